description: HF's layers in DeepSpeed's engine, AutoTP, Ulysses or pipeline
_target_: runners.backends.deepspeed.engine.DeepSpeedEngine
packages: [deepspeed]
preload:
  - runners.backends.deepspeed.engine
  - deepspeed.runtime.zero.muon.muon_optimizer # ZeRO imports it late, at a second for each rank
