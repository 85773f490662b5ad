description: Cells in fp8 or from quantized checkpoints that meet no known fault, for matrix.calibrate
models: [qwen2, llama, qwen3_moe, gemma3_text]
dtypes: [fp8]
layouts: [single]
backends: [hf]
include:
  - {model: qwen3_fp8, layout: dp2, input: packed}
  - {model: qwen2, backend: script_fp8, layout: dp2_zero3}
  - {model: llama, backend: script_fp8}
  - {model: gpt_oss_mxfp4, dtype: bf16}
  - {model: qwen3_fp8, dtype: fp32, backend: deepspeed, layout: dp2_zero2}
  - {model: qwen3_fp8, dtype: bf16, backend: script_torch}
