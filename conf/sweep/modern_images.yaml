description: Three multimodal families with their vision towers, on two engines and in a script
models: [qwen3_vl, qwen2_5_vl, gemma3]
inputs: [images]
dtypes: [fp32, bf16]
layouts: [dp2]
backends: [hf]
include:
  - {dtype: fp32, model: [qwen3_vl, qwen2_5_vl], layout: dp2_zero3} # a tied head meets a fault of FSDP2
  - {dtype: fp32, model: qwen2_5_vl, layout: tp2}
  - {dtype: fp32, backend: deepspeed, layout: dp2_zero2}
  - {dtype: bf16, backend: deepspeed, layout: dp2_zero3}
  - {model: gemma3, backend: script_pictures} # Qwen's processors need torchvision
