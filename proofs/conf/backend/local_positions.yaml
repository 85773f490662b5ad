description: Each Ulysses rank counts positions from 0
extends: deepspeed
patches: {after_build: [proofs.planted.hf.count_positions_from_zero]}
