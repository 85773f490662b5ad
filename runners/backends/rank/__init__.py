"""The job of one rank of an engine."""
