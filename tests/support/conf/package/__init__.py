"""A package whose module does not import."""
