"""A user's data set → the prompts of a batch."""
