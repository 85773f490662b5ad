description: Correct cells that generate, for the false-alarm study of decode
models: [qwen2, gpt2, mistral, mixtral]
dtypes: [fp32, bf16, fp16]
layouts: [single]
backends: [hf, megatron]
checks: [decode]
include:
  - {backend: hf_static, model: qwen3_5, dtype: [fp32, bf16]}
  - {backend: megatron, model: llama, layout: tp2, dtype: [fp32, bf16]}
  - {backend: megatron, model: qwen3_moe, layout: pp2, dtype: [fp32, bf16]}
