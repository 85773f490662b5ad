"""A module for each check in `runners.declared.check_specs`, named after it, with a function `judge`."""
