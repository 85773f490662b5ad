extends: hf
patches: {after_build: [planted.crash_on_one_rank]}
