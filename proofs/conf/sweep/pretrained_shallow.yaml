description: Correct cells of two pretrained models, for proofs.pretrained, which gives them a depth of 2
checks: [layers, logits, loss, grads, step]
include:
  - {model: smollm2, dtype: bf16, backend: [megatron, megatron_stock], layout: [single, pp2]}
  - {model: smollm2, dtype: [fp32, bf16], backend: [hf, megatron], layout: dp2}
  - {model: smollm2, dtype: [fp32, bf16], backend: hf, layout: single}
  - {model: smollm2, dtype: bf16, backend: deepspeed, layout: [dp2_zero1, dp2_zero2, pp2]}
  - {model: smollm2, dtype: fp32, backend: megatron, layout: pp2}
  - {model: openai-community/gpt2, dtype: bf16, backend: megatron, layout: tp2}
  - {model: openai-community/gpt2, dtype: fp32, backend: hf, layout: single}
