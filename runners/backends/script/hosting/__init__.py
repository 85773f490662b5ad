"""Runs a script as torchrun would, within its cell."""
