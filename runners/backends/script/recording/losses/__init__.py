"""Records a step's loss, and what a trainer's settings declare of it."""
