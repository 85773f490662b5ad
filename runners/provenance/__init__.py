"""What a job read from outside its spec. The cache and `resume` depend on it."""
