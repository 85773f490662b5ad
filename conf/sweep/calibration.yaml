description: Cells that meet no known fault, over the plain families, dtypes and backends; matrix.calibrate runs it
models: [llama, llama_linear, gpt2, qwen2, mistral, mixtral, qwen3, qwen3_moe]
dtypes: [fp32, bf16, fp16]
layouts: [pp2]
backends: [megatron]
include:
  - {dtype: fp32, model: [llama, llama_linear, mistral, qwen3], layout: dp2}
  - {dtype: [fp32, bf16], model: [gpt2, qwen2, mixtral, qwen3_moe], backend: megatron_stock, layout: dp2}
  - {dtype: fp32, backend: deepspeed, layout: dp2_zero2}
  - {dtype: [bf16, fp16], model: [mixtral, qwen3_moe], backend: megatron_stock, layout: dp2_ep2}
  - {dtype: [fp32, fp16], model: [llama, gpt2, qwen2, qwen3_moe], backend: hf, layout: dp2}
  - {dtype: bf16, backend: [deepspeed, megatron_deepspeed], layout: pp2}
  - {dtype: fp16, backend: deepspeed, layout: dp2_zero1}
  - {dtype: bf16, model: [llama, gpt2, qwen2, mixtral], backend: hf, layout: single}
  - {dtype: [bf16, fp16], model: [mixtral, qwen3_moe], layout: dp2_ep2}
  - {dtype: [bf16, fp16], model: [gpt2, qwen2], layout: tp2}
  - {dtype: bf16, model: [llama_linear, qwen3], layout: tp2_sp}
  - {dtype: bf16, model: qwen2, backend: [hf, deepspeed], layout: dp2_zero3}
  - {dtype: bf16, model: qwen2, backend: hf, layout: tp2}
  - {dtype: bf16, model: qwen2, backend: deepspeed, layout: cp2_zero1, input: packed}
  - {dtype: bf16, model: qwen2, layout: pp2, input: [padded, packed]}
