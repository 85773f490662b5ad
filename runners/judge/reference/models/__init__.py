"""The classes that a truth is made from, and how each holds its weights."""
