description: The plain families, split in two ways at once on Megatron and pipelined on DeepSpeed
models: [llama, llama_linear, gpt2, qwen2, mistral, mixtral, qwen3, qwen3_moe]
dtypes: [fp32, bf16]
layouts: [tp2_pp2]
backends: [megatron]
exclude: [{model: [mixtral, qwen3_moe]}]
include:
  - {model: [mixtral, qwen3_moe], layout: tp2_pp2_sp} # Megatron's experts need sp under tp
  - {backend: deepspeed, layout: pp2}
  - {backend: hf, layout: single, dtype: fp32}
  - {model: [gpt2, qwen3], backend: megatron_deepspeed, dtype: fp32}
