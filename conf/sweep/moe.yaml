description: Mixtures of experts under expert parallelism, in every dtype
models: [mixtral, qwen3_moe]
dtypes: [fp32, bf16, fp16]
layouts: [dp2_ep2]
backends: [hf, megatron]
include:
  - {model: mixtral, dtype: fp32, backend: megatron, layout: [dp4_ep2, dp2_ep2_zero1, tp2_dp2_ep2_sp]}
  - {model: mixtral, dtype: bf16, backend: deepspeed, layout: dp2_zero2}
