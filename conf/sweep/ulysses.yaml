description: DeepSpeed's all-to-all attention on packed documents
models: [qwen2]
dtypes: [fp32]
layouts: [cp2, cp4, cp8, dp2_cp2] # cp8 has fewer KV heads than ranks
backends: [deepspeed]
inputs: [packed]
include:
  - {layout: cp2, input: padded}
  - {layout: cp2, model: [mistral, mixtral]}
  - {layout: cp2_zero3, dtype: [fp32, bf16]}
