extends: megatron
patches: {after_build: [planted.leave_little_room]}
