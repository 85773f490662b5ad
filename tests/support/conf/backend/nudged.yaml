extends: hf
patches: {after_build: [planted.nudge_mlp]}
