extends: hf
patches: {after_build: [second_faults.leak_accumulated_gradient]}
