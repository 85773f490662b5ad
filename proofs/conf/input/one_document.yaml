description: One document in each microbatch, so that only the split of the sequence is at stake
rows: full
batch_size: 4
length: 64
