"""The fp64 truth, the measured floor and the verdicts."""
