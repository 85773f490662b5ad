extends: hf
export: planted.export_without_last_norm
