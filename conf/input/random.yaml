description: Rows of random tokens, of one length, and a long one in the forward pass
rows: full
batch_size: 16
length: 17
long_row: 321 # bf16 holds whole numbers only up to 256
