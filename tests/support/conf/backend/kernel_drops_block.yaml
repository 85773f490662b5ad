description: A Triton kernel that drops its last partial block
extends: hf
packages: [triton]
patches: {after_build: [planted_kernels.drop_last_block]}
must_call: [planted_kernels.gated_forward]
