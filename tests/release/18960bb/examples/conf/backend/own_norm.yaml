description: A patch swaps in a kernel, and must_call proves that it ran
extends: megatron
patches: {after_build: [my_kernels.swap_norms]}
must_call: [my_kernels.rms_norm]
