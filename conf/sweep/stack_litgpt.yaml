description: litgpt's fine-tuning and pretraining, with LoRA and FSDP
include:
  - {model: own, backend: stack_litgpt_lora, layout: single, dtype: bf16}
  - {model: own, backend: stack_litgpt_lora, layout: dp2_zero3, dtype: fp32}
  - {model: own, backend: stack_litgpt_full, layout: dp2_zero3, dtype: fp32}
  - {model: own, backend: stack_litgpt_pretrain, layout: single, dtype: fp32}
  - {model: own, backend: stack_litgpt_token_mean, layout: single, dtype: fp32}
