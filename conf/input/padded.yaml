description: Random lengths, padded on the left and on the right in turn
rows: padded
side: both
batch_size: 16
length: 24
