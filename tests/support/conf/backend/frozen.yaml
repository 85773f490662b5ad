extends: hf
patches: {after_build: [planted.freeze_norm]}
