description: Cells of the kinds in modern_training that meet no known fault, for matrix.calibrate
include:
  - {backend: megatron_mtp, model: deepseek_v3, dtype: bf16, layout: single}
  - {backend: megatron_mtp, model: qwen2, dtype: fp32, layout: tp2, input: padded}
  - {backend: megatron_mtp, model: qwen3, dtype: fp16, layout: pp2, input: packed}
  - {backend: megatron_mtp2, model: llama, dtype: bf16, layout: dp2}
  - {backend: megatron_seq_aux, model: deepseek_v3, dtype: bf16, layout: single}
  - {backend: megatron_seq_aux, model: mixtral, dtype: fp32, layout: dp2_ep2}
  - {backend: megatron_global_aux, model: glm4_moe, dtype: [fp32, bf16], layout: single}
  - {backend: megatron_router_bias, model: glm4_moe, dtype: fp32, layout: dp2_ep2, input: padded}
  - {backend: megatron_muon, model: qwen2, dtype: fp32, layout: dp2}
  - {backend: megatron_muon, model: mixtral, dtype: bf16, layout: single}
  - {backend: megatron_muon_whole, model: qwen3, dtype: fp32, layout: tp2}
  - {backend: megatron_muon_whole, model: qwen2, dtype: bf16, layout: single}
