description: Real pretrained weights, through the model's chat template
models: [smollm2]
dtypes: [fp32, bf16]
layouts: [pp2, tp2, tp3]
backends: [megatron, deepspeed]
inputs: [chat]
# Training in 16 bits takes minutes a step on a CPU. Ask for it with checks=.
checks: [weights, layers, logits]
exclude: [{backend: deepspeed, layout: [tp2, tp3]}]
