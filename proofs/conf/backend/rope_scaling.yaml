description: RoPE scaling dropped
options: {rope_scaling: false}
