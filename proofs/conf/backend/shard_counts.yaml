description: Loss divided by each sequence shard's own count
extends: deepspeed
patches: {after_build: [proofs.planted.hf.divide_by_own_count]}
