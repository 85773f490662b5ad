description: A miniature Qwen2 on every engine
models: [qwen2]
dtypes: [fp32, bf16, fp16]
layouts: [single, tp2, pp2, dp2, tp2_pp2]
backends: [hf, megatron, deepspeed]
