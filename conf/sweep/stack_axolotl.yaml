description: Axolotl's SFT on packed rows, with LoRA, DDP, FSDP2 and ZeRO
include:
  - {model: qwen2, backend: stack_axolotl_lora, layout: single, dtype: bf16}
  - {model: qwen2, backend: stack_axolotl_lora, layout: dp2, dtype: fp32}
  - {model: qwen2, backend: stack_axolotl_fsdp, layout: dp2_zero3, dtype: fp32}
  - {model: qwen2, backend: stack_axolotl_zero, layout: dp2_zero3, dtype: bf16}
