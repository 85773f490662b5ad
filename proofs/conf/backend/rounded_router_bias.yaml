description: Router bias rounded by a model-wide cast
extends: hf
patches: {after_build: [proofs.planted.hf.cast_whole_model]}
