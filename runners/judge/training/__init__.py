"""Judges losses, updates, merges and the steps after a reload."""
