"""A module for each stage of a cell. `flow.py` puts them in order."""
