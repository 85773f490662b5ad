"""Finds each model, on disk or on the Hub, and has it described."""
