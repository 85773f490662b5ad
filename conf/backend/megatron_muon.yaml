description: megatron with Muon as it comes, which iterates in bf16 on each tp shard; needs emerging-optimizers
extends: megatron
options: {optimizer: muon, muon_extra_scale_factor: 0.2}
