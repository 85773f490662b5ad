"""Drives the real engines. A backend observes; it never judges."""
