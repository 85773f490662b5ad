description: Checkpoints in block-fp8 and mxfp4, and training in fp8, which needs torchao or a GPU
models: [qwen3_fp8, deepseek_v3_fp8, gpt_oss_mxfp4]
dtypes: [bf16]
layouts: [single]
backends: [hf]
include:
  - {dtype: fp32, model: [deepseek_v3_fp8, gpt_oss_mxfp4], backend: deepspeed, layout: dp2_zero2}
  - {dtype: fp32, model: qwen3_fp8, layout: dp2_zero3}
  - {dtype: fp32, model: deepseek_v3_fp8, backend: megatron, layout: dp2_ep2}
  - {model: [qwen3_fp8, gpt_oss_mxfp4], backend: script_torch}
  - {dtype: fp8, model: [qwen2, qwen3_moe], layout: dp2}
  - {dtype: fp8, model: llama, backend: script_fp8, layout: dp2_zero3}
  - {dtype: fp8, model: qwen2, backend: megatron_te, layout: tp2}
