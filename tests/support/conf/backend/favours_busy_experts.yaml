extends: megatron_router_bias
patches: {before_build: [planted_training.favour_busy_experts]}
