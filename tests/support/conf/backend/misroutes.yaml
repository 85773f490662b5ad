extends: hf
patches: {after_build: [planted.pass_over_best_expert]}
