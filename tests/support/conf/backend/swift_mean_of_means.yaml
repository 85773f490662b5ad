extends: stack_swift_lora
patches: {before_build: [planted_swift.average_microbatch_means]}
