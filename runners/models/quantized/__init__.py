"""Block-fp8 and mxfp4 checkpoints: how they are stored, and our own rule for reading them."""
