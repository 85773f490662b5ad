description: LLaMA-Factory's SFT, with packing, LoRA, ZeRO and FSDP
include:
  - {model: qwen2, backend: stack_llamafactory, layout: dp2, dtype: fp32}
  - {model: qwen2, backend: stack_llamafactory_flash, layout: dp2, dtype: bf16}
  - {model: qwen2, backend: stack_llamafactory_lora, layout: single, dtype: bf16}
  - {model: qwen2, backend: stack_llamafactory_lora, layout: dp2, dtype: fp32}
  - {model: qwen2, backend: stack_llamafactory_zero, layout: dp2_zero2, dtype: fp32}
  - {model: qwen2, backend: stack_llamafactory_zero, layout: dp2_zero3, dtype: bf16}
  - {model: qwen2, backend: stack_llamafactory_fsdp, layout: dp2_zero3, dtype: fp32}
  - {model: qwen2, backend: stack_llamafactory_smoothing, layout: single, dtype: fp32}
