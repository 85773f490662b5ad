description: Two rows that are longer than a delta net's chunk of 64 tokens
rows: full
batch_size: 2
length: 71
