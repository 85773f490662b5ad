"""Imported by a warm parent first, since transformers chooses a model's kernels as it imports the model."""

from runners.backends.hooks.triton.interpreter import prepare_interpreter

prepare_interpreter()
