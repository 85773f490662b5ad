torch_name: float16
num_bytes: 2
loss_scale: 1024
