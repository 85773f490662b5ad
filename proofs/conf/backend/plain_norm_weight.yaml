description: A norm's weight used in place of 1 + weight
options: {layernorm_zero_centered_gamma: false}
