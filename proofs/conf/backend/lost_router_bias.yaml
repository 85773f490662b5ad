description: Router bias not loaded
extends: hf
patches: {after_build: [proofs.planted.hf.zero_buffers]}
