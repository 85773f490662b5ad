# bf16, with the blocks' linear layers in the engine's own fp8 recipe.
torch_name: bfloat16
num_bytes: 2
fp8_products: true
