description: Every kind of message between ranks, for trying out ranks that share a GPU
models: [qwen2]
dtypes: [fp32]
layouts: [tp2_pp2, dp2_zero1, tp2_sp, pp2_vp2]
backends: [megatron]
include:
  - {model: mixtral, layout: dp2_ep2}
  - {backend: deepspeed, layout: [pp2, dp2_zero3, dp2_zero2, cp2_zero1]}
  - {backend: megatron_deepspeed, layout: tp2_pp2, dtype: bf16}
  - {backend: hf, layout: dp2_zero3}
