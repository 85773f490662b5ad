description: Correct cells of whole pretrained models, for proofs.pretrained
checks: [layers, logits, loss, grads, step]
include:
  - {model: distilbert/distilgpt2, dtype: bf16, backend: hf, layout: single}
  - {model: smollm2, dtype: bf16, backend: megatron, layout: single}
