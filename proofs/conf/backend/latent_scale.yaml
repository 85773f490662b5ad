description: Latent attention's softmax scale without YaRN's
patches: {after_build: [proofs.planted.modern_layers.scale_scores_by_head_size_alone]}
