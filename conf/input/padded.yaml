description: Random lengths, some padded on the left and some on the right
rows: padded
side: both
batch_size: 16
length: 24
