description: megatron with a balancing loss for each row and a z-loss, both with large coefficients
extends: megatron
options:
  moe_router_load_balancing_type: seq_aux_loss
  moe_aux_loss_coeff: 0.5
  moe_z_loss_coeff: 0.05
  calculate_per_token_loss: false
