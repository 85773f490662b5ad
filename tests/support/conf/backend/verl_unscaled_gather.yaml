extends: stack_verl
patches: {before_build: [planted_verl.forget_ulysses_gradient_scale]}
