"""The names of a cell's runs. A run is one set of ranks, and leaves one trace."""

MAIN = "ranks"  # every cell has it
RELOAD = "reloaded"  # starts from the main run's checkpoint
UNBROKEN = "unbroken"  # a script saves a checkpoint in it, and goes on; it comes with RELOAD
DROPOUT = "dropout"  # one step of a script that recomputes activations, with its dropout on
SURVEY = "survey"  # of a launch command, up to its first update, before there is a sweep for it
SAMPLER = "sampler"  # another backend, which gets the main run's trained weights
RESCORE = "rescored"  # the cell's own backend scores what the sampler generated; it comes with SAMPLER
AGAINST = "against"  # all of the cell's other runs, on the backend that it is compared with

# In UNBROKEN's folder: the script's own folder as it was after the cell's steps, and as it was at the end.
INTERRUPTED, LEFT_BEHIND = "interrupted", "left_behind"


def of_twin(run: str) -> str:
    """The name under which the judge finds the other backend's trace of this run."""
    return f"{AGAINST}/{run}"
