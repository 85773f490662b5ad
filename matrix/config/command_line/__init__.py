"""The command line, through Hydra."""
