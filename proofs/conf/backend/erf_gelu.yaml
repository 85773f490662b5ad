description: erf GELU for tanh GELU
options: {activation_func: gelu}
