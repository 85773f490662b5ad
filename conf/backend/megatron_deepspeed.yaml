description: Megatron's tensor-parallel layers in DeepSpeed's pipeline
_target_: runners.backends.megatron_deepspeed.MegatronDeepSpeedEngine
packages: [megatron-core, deepspeed]
preload: [runners.backends.megatron_deepspeed, deepspeed.runtime.zero.muon.muon_optimizer]
