description: verl's SFT trainer, with both FSDPs, Ulysses, padding and LoRA
include:
  - {model: qwen2, backend: [stack_verl, stack_verl_sdpa], layout: cp2, dtype: fp32}
  - {model: qwen2, backend: stack_verl, layout: dp2_zero3, dtype: bf16}
  - {model: qwen2, backend: stack_verl_lora, layout: dp2_zero3, dtype: fp32}
  - {model: qwen2, backend: stack_verl_padded, layout: single, dtype: fp32}
