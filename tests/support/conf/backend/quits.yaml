extends: hf
patches: {after_build: [planted.exit_quietly]}
