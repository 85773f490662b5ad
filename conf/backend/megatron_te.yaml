description: megatron-core with Transformer Engine's layers, which adds cp; needs a GPU
extends: megatron
_target_: runners.backends.megatron.transformer_engine.TransformerEngine
spec: runners.backends.megatron.spec.TransformerEngineSpec
packages: [transformer-engine]
