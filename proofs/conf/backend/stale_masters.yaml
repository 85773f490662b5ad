description: Masters left stale by a weights-only load
extends: megatron
patches: {before_build: [proofs.planted.training.keep_old_masters]}
