description: Taps compare modules inside a block
extends: megatron
taps:
  decoder.layers.*.input_layernorm: model.layers.*.input_layernorm
  decoder.layers.*.mlp.linear_fc2: model.layers.*.mlp.down_proj
