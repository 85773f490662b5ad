"""Finds the model that a script trains, and reads its calls and its weights."""
