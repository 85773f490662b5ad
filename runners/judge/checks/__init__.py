"""A module for each check in `runners.check_specs`, named after it, with a function `judge`."""
