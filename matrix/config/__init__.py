"""Turns the command line and config files into typed settings."""
