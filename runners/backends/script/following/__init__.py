"""Follows a command through its launchers and subprocesses, so that its training runs in this process."""
