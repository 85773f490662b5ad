description: Local expert index used as the global one
extends: megatron
_target_: proofs.planted.megatron.LoadsLocalExperts
