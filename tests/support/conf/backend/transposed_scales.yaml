extends: hf
patches: {before_build: [planted_precision.transpose_block_scales]}
