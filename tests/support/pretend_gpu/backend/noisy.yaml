extends: hf
patches: {after_build: [gpu_habits.add_noise]}
