description: Every way of splitting a dense model, on up to 8 ranks
models: [qwen2]
dtypes: [fp32]
layouts: [tp2_dp2, dp2_zero1, dp2_zero3]
backends: [hf, megatron, deepspeed]
include:
  - {backend: megatron, layout: [tp8, pp3, pp2_vp2, tp2_sp, tp2_pp2_dp2]}
  - {model: qwen2_deep, backend: megatron, layout: [pp8, pp3_vp2]}
  - {backend: deepspeed, layout: [tp4, pp3, dp2_zero2, pp2_dp2_zero1]}
  - {backend: megatron_deepspeed, layout: [tp2_pp2, tp2_pp2_dp2]}
  - {dtype: [bf16, fp16], backend: [megatron, deepspeed], layout: dp2_zero1}
  - {dtype: bf16, backend: [hf, deepspeed], layout: dp2_zero3}
  - {dtype: bf16, backend: megatron_deepspeed, layout: tp2_pp2}
  # Where a trait meets a layout.
  - {model: llama_linear, backend: [hf, deepspeed], layout: tp2}
  - {model: qwen3, backend: [hf, deepspeed], layout: tp2}
  - {model: [qwen3, gpt2], backend: megatron, layout: tp2_sp}
