extends: hf
_target_: planted.IgnoresLayout
