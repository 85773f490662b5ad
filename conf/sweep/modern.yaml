description: This year's families, with latent attention, delta nets, sinks and grouped experts, on three engines
sweeps: [modern_images, modern_precision, modern_training, modern_kernels]
models:
  [qwen2_moe, glm4_moe, deepseek_v2, deepseek_v3, qwen3_next, qwen3_5, qwen3_5_moe, gpt_oss, gemma3_text, olmo3, phi3]
dtypes: [fp32, bf16]
layouts: [single]
backends: [hf]
include:
  - {backend: megatron, dtype: fp32, model: [qwen2_moe, glm4_moe, deepseek_v3, qwen3_next, qwen3_5_moe], layout: tp2_sp}
  - {backend: megatron, dtype: fp32, model: [qwen3_5, gemma3_text, phi3], layout: tp2}
  - {backend: megatron, dtype: fp32, model: [deepseek_v2, olmo3], layout: pp2}
  - {backend: megatron, dtype: fp32, model: gpt_oss, layout: tp2_dp2_ep2_sp}
  - {backend: megatron, dtype: bf16, model: [qwen2_moe, deepseek_v2, deepseek_v3, qwen3_5_moe, gpt_oss], layout: dp2_ep2}
  - {backend: megatron, dtype: bf16, model: [glm4_moe, qwen3_next, gemma3_text, phi3], layout: pp2}
  - {backend: megatron, dtype: bf16, model: [qwen3_5, olmo3], layout: dp2}
  - {backend: deepspeed, dtype: fp32, layout: dp2_zero2}
  - {backend: deepspeed, dtype: bf16, layout: pp2}
