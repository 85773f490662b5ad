"""The recorders of the runs that keep dropout on: for a resume, and for recomputed masks."""
