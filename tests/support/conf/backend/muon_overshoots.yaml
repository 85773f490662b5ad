extends: megatron_muon
patches: {before_build: [planted_training.overshoot_with_muon]}
