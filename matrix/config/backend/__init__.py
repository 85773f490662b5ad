"""Reads a backend file, with a module for each of its richer keys."""
