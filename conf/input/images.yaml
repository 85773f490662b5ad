description: Random tokens with pictures of random sizes. Some rows have two, and with dp2 one rank has none
rows: padded
side: both
batch_size: 16
length: 17 # without the pictures
pictures: true
