description: As random, at lengths that fused kernels take
rows: full
batch_size: 16
length: 32 # Megatron's fused softmax needs more than 16, and a multiple of 4
long_row: 320
