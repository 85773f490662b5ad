extends: megatron
patches: {after_build: [planted.overflow_gradient]}
