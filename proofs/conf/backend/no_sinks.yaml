description: Attention sinks dropped
patches: {after_build: [proofs.planted.modern_layers.drop_sinks]}
