description: QKV bias not loaded
patches: {after_build: [proofs.planted.megatron.drop_qkv_bias]}
