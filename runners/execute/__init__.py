"""Takes one cell to its result. Imports no torch."""
