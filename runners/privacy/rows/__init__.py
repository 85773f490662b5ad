"""Finds rows of the user's data in a text."""
