extends: stack_litgpt_lora
patches: {before_build: [planted_litgpt.forget_lora_scale]}
