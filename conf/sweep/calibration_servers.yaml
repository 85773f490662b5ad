description: Correct cells on vLLM and SGLang, for the false-alarm study
checks: [decode]
include:
  - {backend: vllm, model: [qwen3, mixtral], dtype: [fp32, bf16]}
  - {backend: vllm, model: mistral, dtype: bf16}
  - {backend: sglang, model: [llama, qwen3_moe], dtype: [fp32, bf16]}
  - {backend: sglang, model: qwen2, dtype: fp16}
