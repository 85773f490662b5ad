"""What a rank checks about an engine's options."""
