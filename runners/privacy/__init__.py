"""Keeps secrets and the user's data out of `out`, the reports and the terminal."""
