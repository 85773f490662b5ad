description: Sliding window one token too wide
options: {window_size: [8, 0]}
