extends: hf
patches: {after_build: [planted.make_nan]}
