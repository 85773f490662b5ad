extends: hf
patches: {after_build: [package.broken.patch]}
