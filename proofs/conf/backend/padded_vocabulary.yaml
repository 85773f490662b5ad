description: Padded vocabulary enters the loss
patches: {after_build: [proofs.planted.megatron.keep_padded_vocabulary]}
