extends: hf
_target_: planted.CrashesOnSave
