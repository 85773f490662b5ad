description: Correct cells on vLLM and SGLang, for the false-alarm study
checks: [decode]
include:
  - {backend: vllm, model: [mistral, mixtral], dtype: [fp32, bf16]}
  - {backend: sglang, model: [llama, qwen3_moe], dtype: [fp32, bf16]}
  - {backend: sglang, model: qwen2, dtype: fp16}
  - {backend: lora_to_sglang, model: qwen3, dtype: bf16, checks: [sync]}
