"""Evidence that the ranks ran what the cell names, and how far it reaches."""
