"""Finds secrets: the values that variables and configs hold, and text that is written like a secret."""
