extends: hf
patches: {after_build: [planted.wait_at_gate]}
