description: The logit of one token is off
extends: hf
patches: {after_build: [proofs.planted.hf.raise_one_logit]}
