"""Turns a model into plain traits."""
