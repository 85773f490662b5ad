extends: hf
_target_: planted.LoadsNothing
