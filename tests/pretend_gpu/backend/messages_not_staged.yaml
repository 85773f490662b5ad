extends: megatron
