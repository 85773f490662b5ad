extends: noisy
patches: {after_build: [gpu_habits.change_the_usual_forward_kernel]}
