extends: megatron_seq_aux
patches: {before_build: [planted_training.drop_z_loss]}
