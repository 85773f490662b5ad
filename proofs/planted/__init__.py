"""Real parity faults, planted through the doors of a backend file."""
