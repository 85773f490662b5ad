"""The steps that resolve one cell."""
