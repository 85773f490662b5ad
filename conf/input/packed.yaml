description: Three documents in each row
rows: packed
batch_size: 8
length: 47 # no cp divides it
