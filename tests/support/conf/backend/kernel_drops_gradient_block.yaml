description: A Triton kernel whose backward pass drops its last partial block
extends: hf
packages: [triton]
patches: {after_build: [planted_kernels.drop_last_block_of_gradient]}
must_call: [planted_kernels.gated_forward]
