script: scripts/qwen_pictures.py {model} grid
