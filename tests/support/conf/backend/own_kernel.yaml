description: A sound Triton kernel
extends: hf
packages: [triton]
patches: {after_build: [planted_kernels.use_kernel]}
must_call: [planted_kernels.gated_forward]
