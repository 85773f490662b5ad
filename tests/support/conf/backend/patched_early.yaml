extends: hf
patches: {before_build: [planted.double_silu]}
