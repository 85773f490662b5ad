"""Gives a command what it asks for, at a size that can be judged: its checkpoint, settings and data."""
