description: A script whose Triton kernel drops its last partial block
extends: script_torch
packages: [triton]
patches: {before_build: [planted_kernels.drop_last_block]}
must_call: [planted_kernels.gated_forward]
