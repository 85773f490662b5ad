torch_name: float32
num_bytes: 4
