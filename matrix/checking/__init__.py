"""Turns a launch command into a sweep: finds its model, its ranks and its dtype, and writes the files."""
