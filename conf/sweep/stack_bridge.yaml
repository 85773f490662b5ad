description: Megatron Bridge's recipes, from scratch and from a checkpoint
include:
  - {model: qwen2, backend: stack_bridge, layout: pp2, dtype: fp32}
  - {model: qwen2, backend: stack_bridge, layout: dp2_zero1, dtype: bf16}
  - {model: qwen2, backend: stack_bridge_sft, layout: tp2_sp, dtype: fp32}
