extends: megatron
options: {rotary_base: 10000}
