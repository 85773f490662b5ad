options: {masked_softmax_fusion: true}
