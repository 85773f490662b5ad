description: Correct training scripts of each kind, for matrix.calibrate
models: [qwen2]
dtypes: [fp32, bf16]
layouts: [single]
backends: [script_torch, script_lion, script_dpo, script_grpo, script_lora, script_resume]
include:
  - {backend: script_own, model: own, layout: [single, tp2, tp2_dp2]}
  - {backend: script_pipeline, model: own, layout: [single, pp2]}
  - {backend: script_megatron, layout: [tp2_sp, pp2]}
  - {backend: script_megatron, model: llama, layout: dp2_zero1}
  - {backend: script_lion, model: llama, layout: dp2_zero3}
  - {backend: script_torch, model: [gpt2, qwen3], layout: dp2}
  - {backend: script_accelerate, model: mistral}
  - {backend: script_trainer, model: qwen3, layout: dp2_zero2}
  - {backend: script_trainer_resume, model: llama}
