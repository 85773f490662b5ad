extends: hf
patches: {after_build: [proofs.planted.hf.divide_by_own_count]}
