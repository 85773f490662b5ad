"""The baseline of one cell, under torchrun: import the named libraries, and meet at a barrier."""

import importlib
import sys

import torch.distributed as dist

for module in sys.argv[1:]:
    importlib.import_module(module)
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
