"""Runs Triton's kernels on a CPU, in its interpreter, and refuses what that would compute wrongly."""
