extends: megatron
patches: {after_build: [planted.drop_qkv_bias]}
