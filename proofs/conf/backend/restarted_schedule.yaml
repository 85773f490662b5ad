description: The schedule starts again after a load
extends: megatron
options: {lr_decay_style: cosine, lr_decay_steps: 6}
patches: {before_build: [proofs.planted.training.forget_schedule]}
