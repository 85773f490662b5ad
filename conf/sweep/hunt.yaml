description: Every pair of family, dtype, layout, input and common option of Megatron and DeepSpeed
cover: pairs
models: [llama, gpt2, qwen2, qwen3, mistral, mixtral, qwen3_moe, qwen2_moe, glm4_moe, deepseek_v2, deepseek_v3,
  qwen3_next, qwen3_5, qwen3_5_moe, gpt_oss, gemma3_text, olmo3, phi3, llama_linear, qwen2_deep]
dtypes: [fp32, bf16, fp16]
layouts: [single, tp2, tp2_sp, pp2, pp3, pp2_vp2, dp2, dp3, dp2_zero1, dp2_zero2, dp2_zero3, dp3_zero1, dp3_zero2,
  dp3_zero3, dp2_ep2, dp2_ep2_zero1, dp4_ep2_zero1, cp2, cp2_zero1, cp2_zero2, cp2_zero3, dp2_cp2_zero2, tp2_pp2_sp,
  tp2_dp2, tp2_dp2_zero1, tp2_dp2_zero2, tp2_dp2_sp_zero1, pp2_dp2, pp2_dp2_zero1, pp2_vp2_dp2_zero1, pp2_dp2_ep2,
  tp2_dp2_ep2_sp]
backends: [megatron_options, deepspeed_options]
inputs: [random, padded, packed]
exclude:
  # These only switch off a part of ZeRO, so elsewhere they would count as covered and test nothing.
  - backend: [deepspeed_options+reduce=scattered, deepspeed_options+reduce=allreduce]
    layout: &no_zero [single, tp2, pp2, pp3, dp2, dp3, cp2, tp2_dp2, pp2_dp2]
  # DeepSpeed refuses these two, by name.
  - {backend: deepspeed_options+data_types.grad_accum_dtype=fp32, dtype: [bf16, fp16], layout: *no_zero}
  - backend: deepspeed_options+gradient_predivide_factor=2
    layout: [dp2_zero2, dp2_zero3, dp3_zero2, dp3_zero3, cp2_zero2, cp2_zero3, dp2_cp2_zero2, tp2_dp2_zero2]
  # Under tp, the alltoall dispatcher gathers tensors of unequal sizes, which gloo cannot do.
  - backend: megatron_options+dispatcher=overlap
    layout: [tp2_sp, tp2_pp2_sp, tp2_dp2_sp_zero1, tp2_dp2_ep2_sp]
  # Two faults in docs/engine-faults.md that no patch undoes, so these cells could show nothing else.
  - {backend: megatron_options+recompute=mlp, model: gpt2}
  - {model: [qwen3_next, qwen3_5, qwen3_5_moe], input: packed}
