taps: {decoder.layers.*.attention: model.layers.*.self_attn}
