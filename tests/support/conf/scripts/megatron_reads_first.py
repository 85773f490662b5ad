"""Reads the checkpoint before it imports Megatron, and then forgets to load it."""

import runpy
import sys
from pathlib import Path

from safetensors.torch import load_file

stored = load_file(Path(sys.argv[sys.argv.index("--model") + 1]) / "model.safetensors")
runpy.run_path(str(Path(__file__).with_name("megatron_loop.py")), run_name="__main__")
