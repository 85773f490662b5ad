patches: {after_build: [checkpoints.save_variants]}
