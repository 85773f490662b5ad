description: Norm epsilon left at its default
options: {layernorm_epsilon: 1.0e-5}
