"""Turns an input's settings into tokens. It builds no model."""
