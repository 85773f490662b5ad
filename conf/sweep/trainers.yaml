description: Example training scripts of four kinds, with accumulation and unequal numbers of labels
models: [qwen2]
dtypes: [fp32, bf16]
layouts: [single, dp2]
backends: [script_torch, script_accelerate, script_trainer, script_trl, script_lora, script_dpo]
include:
  - {backend: [script_torch, script_accelerate], layout: dp2_zero3} # FSDP2
  - {backend: script_accelerate, layout: dp2_zero1}
  - {backend: script_trainer, layout: [dp2_zero1, dp2_zero2, dp2_zero3]}
  - {backend: script_lora, layout: [dp2_zero2, dp2_zero3]}
