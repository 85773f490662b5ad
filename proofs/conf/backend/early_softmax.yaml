description: Router softmax before top-k
options: {moe_router_pre_softmax: true}
