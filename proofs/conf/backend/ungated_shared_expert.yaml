description: Shared expert without its gate
patches: {after_build: [proofs.planted.modern_layers.open_shared_expert_gate]}
