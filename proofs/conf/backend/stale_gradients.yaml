description: Gradients not cleared between steps
extends: megatron
_target_: proofs.planted.megatron.KeepsGradients
