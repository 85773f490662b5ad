description: Padded, packed, long and chat inputs
models: [qwen2, gpt2, mistral]
dtypes: [fp32]
layouts: [pp2]
backends: [megatron, deepspeed]
inputs: [padded, packed]
include:
  - {model: qwen2, backend: hf, layout: dp2, input: [padded, packed, chat]}
  - {model: llama, backend: megatron, input: long}
