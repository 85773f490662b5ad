description: A Triton kernel that uses bf16 whatever it is given
extends: hf
packages: [triton]
patches: {after_build: [planted_kernels.round_to_bf16_inside]}
must_call: [planted_kernels.gated_forward]
