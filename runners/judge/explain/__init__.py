"""Names the likely cause of a failure. It adds text, and never changes a status."""
