extends: deepspeed
_target_: planted_engines.ClipsHigh
