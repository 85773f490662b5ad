extends: stack_axolotl_lora
patches: {before_build: [planted_axolotl.shrink_gradient_through_output_projection]}
