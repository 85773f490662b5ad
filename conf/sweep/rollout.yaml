description: Generation through each engine's cache and on vLLM and SGLang; and updates of a sampler's weights or adapter
models: [qwen2, mistral, mixtral, qwen3_5]
dtypes: [fp32, bf16]
layouts: [single]
backends: [hf, hf_static, megatron]
checks: [decode]
include:
  - {backend: [hf, megatron], model: [qwen2, mistral], layout: tp2}
  - {backend: megatron, model: [qwen2, mixtral], layout: pp2}
  - {backend: megatron_to_hf, model: qwen2, layout: tp2, checks: [sync]}
  # `make servers` installs these.
  - {backend: [vllm, sglang], model: [qwen3, mixtral]}
  - {backend: vllm, model: mistral, layout: tp2, dtype: fp32}
  - {backend: megatron_to_vllm, model: qwen3, layout: tp2_pp2, dtype: fp32, checks: [sync]}
  - {backend: megatron_to_sglang, model: qwen3_moe, layout: tp2_pp2_sp, dtype: bf16, checks: [sync]}
  - {backend: megatron_to_sglang, model: qwen3, layout: tp2_pp2, dtype: fp32, checks: [sync]}
  - {backend: [lora_to_vllm, lora_to_sglang, merged_to_vllm], model: qwen3, dtype: bf16, checks: [sync]}
