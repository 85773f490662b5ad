description: RoPE theta left at 10,000
options: {rotary_base: 10000}
