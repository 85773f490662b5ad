description: q, k, v stacked, in both directions
extends: megatron
_target_: proofs.planted.megatron.StacksQkv
