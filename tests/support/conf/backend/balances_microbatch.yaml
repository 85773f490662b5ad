extends: megatron_seq_aux
patches: {before_build: [planted_training.balance_whole_microbatch]}
