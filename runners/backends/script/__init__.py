"""A user's training script as a backend: it runs unchanged, and hooks record what it does."""
