description: A port of Qwen2 to Megatron, with two mistakes
extends: megatron
build: qwen2_port.build
