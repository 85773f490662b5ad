"""What this machine has, and how cells share it."""
