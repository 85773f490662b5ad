description: megatron with a balancing loss over all ranks and one for each microbatch, with large coefficients
extends: megatron
options:
  moe_router_load_balancing_type: [global_aux_loss, aux_loss]
  moe_aux_loss_coeff: [1.0, 0.2]
