"""Turns cells into result files."""
