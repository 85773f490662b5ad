description: Example training scripts with their own losses, optimizers, models, layouts and resumes
models: [qwen2]
dtypes: [fp32, bf16]
layouts: [single, dp2]
backends: [script_torch, script_accelerate, script_trainer, script_trl, script_lora, script_dpo, script_grpo]
include:
  - {backend: [script_torch, script_accelerate], layout: dp2_zero3} # FSDP2
  - {backend: script_accelerate, layout: dp2_zero1}
  - {backend: script_trainer, layout: [dp2_zero1, dp2_zero2, dp2_zero3]}
  - {backend: script_lora, layout: [dp2_zero2, dp2_zero3]}
  - {backend: script_lion, layout: [single, dp2_zero3]}
  - {backend: script_resume, layout: [single, dp2_zero3]}
  - {backend: script_trainer_resume, layout: [dp2, dp2_zero2]}
  - {backend: script_own, model: own, layout: [single, tp2_dp2]}
  - {backend: script_pipeline, model: own, layout: [pp2, pp2_dp2]}
  - {backend: script_megatron, layout: [tp2_sp, pp2, dp2_zero1]}
