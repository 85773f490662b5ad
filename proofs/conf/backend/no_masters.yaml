description: No fp32 masters, at a rate of 1e-4
extends: megatron
options: {lr: 1.0e-4}
patches: {before_build: [proofs.planted.training.step_in_bf16]}
