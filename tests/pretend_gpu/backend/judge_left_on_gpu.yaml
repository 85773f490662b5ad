extends: hf
