"""How a model trains: which parameters, on which tokens, with which optimizer."""
