extends: hf
lora: {r: 4, target_modules: all-linear}
