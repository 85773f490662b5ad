script: scripts/qwen_pictures.py {model} no_pictures
