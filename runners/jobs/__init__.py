"""What the driver and a job hand to each other."""
