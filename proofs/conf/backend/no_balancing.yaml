description: Balancing loss dropped from the gradients
extends: megatron
patches: {before_build: [proofs.planted.training.drop_balancing_gradient]}
