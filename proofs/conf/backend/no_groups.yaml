description: Experts chosen without their groups
options: {moe_router_group_topk: 4}
