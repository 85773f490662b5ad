description: Mamba's z, x, B, C and dt split as one block
extends: megatron
_target_: planted_mamba.SplitsMixerAsOne
