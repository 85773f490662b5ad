"""The processes that start a job's ranks: a warm parent on this machine, or torchrun on each node."""
