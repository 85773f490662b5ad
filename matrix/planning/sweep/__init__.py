"""Expands a sweep into points. It starts no job."""
