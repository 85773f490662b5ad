extends: hf
patches: {after_build: [planted.leave_little_room]}
