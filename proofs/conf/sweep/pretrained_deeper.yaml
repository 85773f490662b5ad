description: Correct cells of SmolLM2, for proofs.pretrained, which gives them a depth of 6
models: [smollm2]
dtypes: [bf16]
layouts: [single]
backends: [megatron, hf]
checks: [layers, logits, loss, grads, step]
include:
  - {dtype: fp32, backend: megatron, layout: pp2}
