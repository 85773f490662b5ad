extends: megatron
patches: {before_build: [second_faults.shrink_batched_gradients]}
