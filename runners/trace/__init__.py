"""The trace: what one run of a backend did. Every backend writes one, and the judge reads no other record."""
