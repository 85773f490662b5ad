description: torchtitan's Llama on packed documents, under FSDP2 and tp
include:
  - {model: own, backend: stack_torchtitan, layout: [single, tp2_dp2], dtype: fp32}
  - {model: own, backend: stack_torchtitan, layout: [dp2_zero3, tp2], dtype: bf16}
