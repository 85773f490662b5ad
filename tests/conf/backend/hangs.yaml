extends: hf
patches: {after_build: [planted.hang_on_rank_one]}
