description: What make test-lowest runs
models: [qwen2]
dtypes: [fp32, bf16]
layouts: [single, dp2, tp2_pp2]
backends: [hf, megatron]
include:
  - {dtype: fp32, backend: megatron, layout: [dp2_zero1, pp2_vp2]}
  - {dtype: fp32, backend: megatron, model: mixtral, layout: dp2_ep2}
  - {dtype: fp32, backend: megatron_fused, model: gpt2, layout: single}
  - {dtype: fp32, backend: deepspeed, layout: [single, tp2, pp2]}
  - {dtype: bf16, backend: deepspeed, layout: [dp2_zero2, dp2_zero3]}
expect:
  - backend: deepspeed
    layout: pp2
    check: [grads, step, reload]
    max_error: 10
    reason: DeepSpeed 0.18.0's pipeline does not divide by the number of microbatches (docs/engine-faults.md)
  - backend: deepspeed
    layout: dp2_zero2
    check: [grads, step]
    max_error: 10
    reason: DeepSpeed 0.18.0's ZeRO-2 keeps only the last microbatch's gradient (docs/engine-faults.md)
