description: Megatron-LM's trainer, under each of its splits
include:
  - {model: qwen2, backend: stack_megatron_lm, layout: tp2_sp, dtype: fp32}
  - {model: qwen2, backend: stack_megatron_lm, layout: pp2_vp2, dtype: fp32}
  - {model: qwen2, backend: stack_megatron_lm, layout: dp2_zero1, dtype: bf16}
  - {model: mixtral, backend: stack_megatron_lm_moe, layout: dp2_ep2, dtype: fp32}
  - {model: llama, backend: stack_megatron_lm_llama3, layout: single, dtype: fp32}
