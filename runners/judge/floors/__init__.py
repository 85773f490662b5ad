"""The measures of error, and every rule that can move a floor."""
