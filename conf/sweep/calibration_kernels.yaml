description: Correct cells with Triton's kernels or with Mamba, for matrix.calibrate
models: [nemotron_h]
dtypes: [fp32, bf16, fp16]
layouts: [single]
backends: [hf]
inputs: [few]
checks: [layers, logits, loss, grads, step]
include:
  - {dtype: [fp32, fp16], backend: megatron}
  - {dtype: [fp32, fp16], backend: hf_liger, model: qwen2}
  - {dtype: fp16, backend: hf_fla, model: qwen3_5}
