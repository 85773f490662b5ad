options: {rotary_bass: 1}
