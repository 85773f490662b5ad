description: megatron with a head for multi-token prediction, weighted as in DeepSeek-V3
extends: megatron
options: {mtp_num_layers: 1, mtp_loss_scaling_factor: 0.3}
