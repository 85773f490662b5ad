description: megatron with megatron-core's own defaults for averaging, reducing and optimizing
extends: megatron
accumulate_in_fp32: false
options:
  calculate_per_token_loss: false
  grad_reduce_in_fp32: false
  adam_beta2: 0.999
  adam_eps: 1.0e-8
  weight_decay: 0.01
  clip_grad: 1.0
