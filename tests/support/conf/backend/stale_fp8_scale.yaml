extends: hf
patches: {after_build: [planted_precision.use_stale_scale]}
