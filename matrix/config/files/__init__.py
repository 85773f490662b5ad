"""Reads text and YAML files."""
