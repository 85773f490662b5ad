description: Triton's kernels of Liger, flash-linear-attention and Mamba; `make kernels` installs them
# No kernel runs in bf16, which a CPU cannot judge. The interpreter is slow, so only Mamba's shards reload.
models: [qwen2]
dtypes: [fp32, fp16]
layouts: [single]
backends: [hf_liger]
inputs: [few]
checks: [weights, layers, logits, loss, grads, replicas, step]
include:
  - {dtype: fp32, model: gemma3_text, layout: dp2}
  - {dtype: fp32, backend: script_liger, input: random}
  - {dtype: fp32, backend: hf_fla, model: qwen3_5, input: few_long}
  - {dtype: [fp32, bf16], backend: hf, model: nemotron_h, input: random}
  - {dtype: fp16, backend: megatron, model: nemotron_h, layout: pp2}
  - dtype: fp32
    backend: megatron
    model: nemotron_h
    layout: tp2
    checks: [weights, layers, logits, loss, grads, replicas, step, reload]
