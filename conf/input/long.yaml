description: Two rows of 2,048 random tokens
rows: full
batch_size: 2
length: 2048
