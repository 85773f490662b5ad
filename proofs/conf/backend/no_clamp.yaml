description: Experts' activation not clamped
options: {activation_func_clamp_value: 1.0e+4}
