"""Runs one cell. The modules directly in this package import no torch."""
