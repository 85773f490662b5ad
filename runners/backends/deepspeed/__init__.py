"""DeepSpeed's engine, AutoTP, Ulysses and pipeline."""
