"""The redacted form of each kind of file that reaches `out`."""
