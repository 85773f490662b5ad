extends: hf
_target_: planted.AutocastsToFp16
