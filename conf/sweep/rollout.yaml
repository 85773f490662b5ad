description: Generation through each engine's cache, for a dense, a windowed, an expert and a hybrid model; and weight updates
models: [qwen2, mistral, mixtral, qwen3_5]
dtypes: [fp32, bf16]
layouts: [single]
backends: [hf, hf_static, megatron]
checks: [decode]
include:
  - {backend: [hf, megatron], model: [qwen2, mistral], layout: tp2}
  - {backend: megatron, model: [qwen2, mixtral], layout: pp2}
  - {backend: megatron_to_hf, model: qwen2, layout: tp2, checks: [sync]}
