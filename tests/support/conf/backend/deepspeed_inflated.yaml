extends: deepspeed
patches: {after_build: [planted.inflate_first_gradient]}
