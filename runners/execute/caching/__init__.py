"""Miniatures and references that cells share."""
