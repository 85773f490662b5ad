"""Evidence that the verdicts are right. It uses the product as a user does, and is not installed with it."""
