description: A patch swaps in a kernel, and must_call proves that it ran
extends: megatron
patches: {after_build: [kernels.swap_norms]}
must_call: [kernels.rms_norm]
