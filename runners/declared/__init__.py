"""The parts of a cell that a user declares, as plain values, and the table of checks."""
