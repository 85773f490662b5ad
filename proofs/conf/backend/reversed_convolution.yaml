description: Delta net's convolution reversed
patches: {after_build: [proofs.planted.modern_layers.reverse_convolution]}
