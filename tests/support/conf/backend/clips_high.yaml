extends: hf
_target_: planted.ClipsHigh
