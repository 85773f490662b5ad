description: Cells of the modern sweep's families that meet no known fault, for matrix.calibrate
models:
  [qwen2_moe, glm4_moe, deepseek_v2, deepseek_v3, qwen3_next, qwen3_5, qwen3_5_moe, gpt_oss, gemma3_text, olmo3, phi3]
dtypes: [bf16]
layouts: [pp2]
backends: [megatron]
exclude: [{model: qwen3_5}] # it would reload into tp2 without sp
include:
  - {dtype: fp32, backend: deepspeed, layout: dp2_zero2}
  - {dtype: [fp32, fp16], model: [qwen2_moe, glm4_moe, deepseek_v3, gpt_oss], layout: dp2_ep2}
  - {dtype: fp32, model: qwen3_5_moe, layout: dp2_ep2} # in fp16, Hugging Face's own model can overflow
  - {model: [deepseek_v2, deepseek_v3, qwen3_5, gpt_oss, gemma3_text, olmo3, phi3], backend: hf, layout: dp2}
  - {model: [gemma3_text, phi3], layout: tp2}
  - {model: [qwen2_moe, glm4_moe, qwen3_next, qwen3_5], layout: tp2_sp}
