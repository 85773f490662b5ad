script: scripts/qwen_pictures.py {model} blind
