description: YaRN's attention scale dropped
patches: {after_build: [proofs.planted.modern_layers.drop_yarn_scale]}
