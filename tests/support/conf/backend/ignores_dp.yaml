extends: megatron
_target_: planted_engines.IgnoresDp
