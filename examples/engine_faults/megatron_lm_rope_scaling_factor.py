"""Megatron-LM's trainer parses --rope-scaling-factor, and builds its model with a factor of 8 all the same.

Llama 3.2 has 32. Run this with .engines/stacks/megatron_lm/bin/python, which has megatron-core 0.19.2.
"""

import sys

from megatron.training.argument_utils import gpt_config_from_args
from megatron.training.arguments import parse_args, validate_args

sys.argv[1:] = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 8 --seq-length 64 --max-position-embeddings 64
    --micro-batch-size 1 --vocab-size 256 --transformer-impl local --no-rope-fusion
    --position-embedding-type rope --use-rope-scaling --rope-scaling-factor 32
""".split()  # noqa: SIM905 (as on a command line)
args = validate_args(parse_args())
# pretrain_gpt.py builds its model from this config.
config = gpt_config_from_args(args)
print(f"asked for: {args.rope_scaling_factor}")
print(f"Megatron: {config.rope_scaling_factor}")
