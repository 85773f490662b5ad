description: Wrong layer numbers under interleaving
extends: megatron
_target_: proofs.planted.megatron.NumbersLayersByRank
options: {batch_p2p_comm: false}
