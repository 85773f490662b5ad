description: TRL's own command line, for SFT, DPO, GRPO and reward models
include:
  - {model: qwen2, backend: stack_trl, layout: dp2, dtype: fp32}
  - {model: qwen2, backend: stack_trl_lora, layout: single, dtype: bf16}
  - {model: qwen2, backend: stack_trl_zero, layout: dp2_zero3, dtype: bf16}
  - {model: qwen2, backend: stack_trl_fsdp, layout: dp2_zero3, dtype: bf16}
  - {model: qwen2, backend: stack_trl_dpo, layout: dp2, dtype: fp32}
  - {model: qwen2, backend: stack_trl_grpo, layout: dp2, dtype: fp32}
  - {model: qwen2, backend: stack_trl_reward, layout: single, dtype: fp32}
