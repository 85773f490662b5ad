"""The losses that a truth can follow, besides the plain cross entropy."""
