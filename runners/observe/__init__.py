"""What ranks and the reference record, and how it is read back."""
