extends: megatron_fused
patches: {after_build: [second_faults.inflate_fused_loss_gradient]}
