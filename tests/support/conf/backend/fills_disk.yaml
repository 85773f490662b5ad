extends: hf
patches: {after_build: [planted.fill_disk]}
