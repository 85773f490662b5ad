extends: megatron_mtp2
patches: {before_build: [planted_training.count_all_positions]}
