description: transformers with sdpa; its own tensor and expert parallelism, DDP and FSDP2
_target_: runners.backends.hf.engine.HfEngine
preload: [runners.backends.hf.engine]
