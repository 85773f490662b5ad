"""Shrinks a model's config, and draws weights for it."""
