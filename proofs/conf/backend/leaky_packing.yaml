description: Packed documents attend to each other
extends: hf
patches: {after_build: [proofs.planted.hf.pass_mask_of_ones]}
