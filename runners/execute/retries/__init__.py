"""Runs of a cell that explain its first results."""
