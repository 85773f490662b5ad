description: megatron with the update of the routers' bias, for a model that has one
extends: megatron
options: {moe_router_enable_expert_bias: true, moe_router_bias_update_rate: 0.01}
