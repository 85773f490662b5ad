description: Tied embedding gradients not summed across stages
patches: {after_build: [proofs.planted.megatron.skip_embedding_reduction]}
