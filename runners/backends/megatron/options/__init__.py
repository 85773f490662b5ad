"""Checks in a rank that each option takes effect."""
