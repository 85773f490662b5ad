"""Runs inside a server on a CPU, in its own Python, and stands in for its compiled kernels."""
