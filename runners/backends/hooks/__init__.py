"""The user's patches, and the watch behind `must_call`."""
