"""Starts jobs, watches them and leaves no process behind."""
