"""What each training framework needs in a test: a module for each, with a function `prepare(stack)`."""
