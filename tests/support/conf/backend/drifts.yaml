extends: hf
_target_: planted.Drifts
