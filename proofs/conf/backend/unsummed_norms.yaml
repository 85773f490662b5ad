description: Norm gradients not summed under sequence parallelism
patches: {after_build: [proofs.planted.megatron.untag_norms]}
