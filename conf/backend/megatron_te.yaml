description: megatron-core with Transformer Engine's layers, which adds cp; needs a GPU
_target_: runners.backends.megatron.transformer_engine.TransformerEngine
spec: runners.backends.megatron.spec.TransformerEngineSpec
packages: [megatron-core, transformer-engine]
accumulate_in_fp32: true
env: {NVIDIA_TF32_OVERRIDE: "0"} # its fp32 products would use TF32, and the floor's do not
