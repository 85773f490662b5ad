"""Runs one command line after another, to narrow a failure down."""
