extends: noisy
patches: {after_build: [gpu_habits.change_a_gradient]}
