"""Turns what the hooks saw into a recording."""
