description: ms-swift's SFT, with LoRA, packing, ZeRO, FSDP and sequence parallelism
include:
  - {model: qwen2, backend: stack_swift, layout: dp2, dtype: fp32}
  - {model: qwen2, backend: stack_swift_lora, layout: single, dtype: [fp32, bf16]}
  - {model: qwen2, backend: stack_swift_packing, layout: dp2, dtype: fp32}
  - {model: qwen2, backend: stack_swift_zero, layout: dp2_zero3, dtype: bf16}
  - {model: qwen2, backend: stack_swift_fsdp, layout: dp2_zero3, dtype: fp32}
  - {model: qwen2, backend: stack_swift_ulysses, layout: cp2, dtype: fp32}
  - {model: qwen2, backend: stack_swift_smoothing, layout: single, dtype: fp32}
