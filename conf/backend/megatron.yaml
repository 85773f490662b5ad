description: megatron-core's GPTModel with the local layer spec, under its own schedule
_target_: runners.backends.megatron.engine.MegatronEngine
packages: [megatron-core]
preload: [runners.backends.megatron.engine]
accumulate_in_fp32: true
