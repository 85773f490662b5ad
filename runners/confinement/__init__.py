"""Keeps a script under test from changing any file that is not its own."""
