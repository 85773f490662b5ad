"""Judges what follows a save: a resumed run, and a model that was saved for use."""
