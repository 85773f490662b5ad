extends: hf
patches: {after_build: [planted_precision.stay_in_bf16]}
