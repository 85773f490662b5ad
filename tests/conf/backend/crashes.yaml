extends: hf
patches: {after_build: [planted.crash_on_rank_one]}
