description: Three documents in each row
rows: packed
batch_size: 8
length: 35 # no cp divides it
