"""Turns settings into validated cells."""
