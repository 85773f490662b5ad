"""An inference server as a backend: token ids go in, and log-probabilities come out."""
