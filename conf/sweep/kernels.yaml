description: Megatron's fused kernels, for a gated MLP, a GELU with a bias, and experts
models: [qwen2]
dtypes: [fp32, bf16, fp16]
layouts: [single]
backends: [megatron_fused]
inputs: [aligned]
include:
  - {dtype: bf16, layout: tp2_pp2}
  - {dtype: [fp32, bf16], model: gpt2}
  - {dtype: bf16, model: mixtral, layout: dp2_ep2}
