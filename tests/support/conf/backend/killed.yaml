extends: hf
patches: {after_build: [planted.kill_one_rank]}
