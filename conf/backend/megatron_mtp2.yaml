description: megatron with a head that predicts two further tokens, under a mean of microbatch means
extends: megatron
options: {mtp_num_layers: 2, mtp_loss_scaling_factor: 0.3, calculate_per_token_loss: false}
