description: Rows of random tokens, of one length
rows: full
batch_size: 16
length: 17
