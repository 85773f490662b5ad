extends: hf
patches: {after_build: [planted.take_mean_of_means]}
