"""Speed and memory, each measured beside its baseline. It is not installed with the product."""
