"""transformers with its own tensor and expert parallelism, DDP and FSDP2."""
