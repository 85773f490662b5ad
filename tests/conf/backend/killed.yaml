extends: hf
patches: {after_build: [planted.kill_rank_one]}
