description: Correct training scripts of each kind, for matrix.calibrate
models: [qwen2]
dtypes: [fp32, bf16]
layouts: [single]
backends: [script_torch, script_lion, script_dpo, script_grpo, script_lora, script_resume]
include:
  - {backend: script_own, model: own, layout: [single, dp2, tp2, tp2_dp2]}
  - {backend: script_pipeline, model: own, layout: [single, pp2]}
  - {backend: script_megatron, layout: tp2_sp}
  - {backend: script_megatron, model: llama, layout: pp2}
  - {backend: script_lion, model: llama, layout: dp2_zero3}
  - {backend: [script_lion, script_torch], model: gpt2}
  - {backend: script_accelerate, model: mistral}
  - {backend: script_trainer, model: qwen3}
  - {backend: script_trainer_resume, model: llama}
