description: Options go to the engine's own config
extends: megatron
options: {recompute_granularity: full, recompute_method: uniform, recompute_num_layers: 1}
