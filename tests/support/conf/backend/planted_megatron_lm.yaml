extends: stack_megatron_lm
patches: {before_build: [planted_megatron_lm.keep_old_gradients]}
