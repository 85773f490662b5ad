description: The same port, with both mistakes fixed
extends: megatron
build: qwen2_port_fixed.build
