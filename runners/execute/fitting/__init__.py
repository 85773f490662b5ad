"""Whether a cell fits this machine."""
