extends: hf
patches: {after_build: [planted.hang_on_one_rank]}
