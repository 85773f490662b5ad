extends: hf
patches: {after_build: [planted.inflate_gradient]}
