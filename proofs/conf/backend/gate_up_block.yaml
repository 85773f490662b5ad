description: Gate and up split as one block
extends: megatron
_target_: proofs.planted.megatron.SplitsGateAndUpAsOne
