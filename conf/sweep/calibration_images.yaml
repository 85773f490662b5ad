description: Cells with pictures that meet no known fault, for matrix.calibrate
models: [qwen3_vl, qwen2_5_vl, gemma3]
inputs: [images]
dtypes: [bf16]
layouts: [dp2]
backends: [hf]
include:
  - {dtype: [fp32, fp16], backend: deepspeed, layout: dp2_zero2}
  - {model: gemma3, backend: script_pictures}
