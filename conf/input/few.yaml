description: Four short rows, padded on the right, for kernels in Triton's slow interpreter
rows: padded
side: right
batch_size: 4
length: 22
