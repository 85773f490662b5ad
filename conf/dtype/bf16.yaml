torch_name: bfloat16
num_bytes: 2
