description: megatron, with a row for each mix of the options that teams commonly set
extends: megatron
vary:
  recompute:
    - null
    - {name: attention, options: {recompute_granularity: selective}}
    - {name: mlp, options: {recompute_granularity: selective, recompute_modules: [mlp, layernorm]}}
    - {name: moe, options: {recompute_granularity: selective, recompute_modules: [moe]}}
    - {name: uniform, options: {recompute_granularity: full, recompute_method: uniform, recompute_num_layers: 1}}
    - {name: block, options: {recompute_granularity: full, recompute_method: block, recompute_num_layers: 1}}
  overlap:
    - null
    - {name: grads, options: {overlap_grad_reduce: true}}
    - {name: buckets, options: {overlap_grad_reduce: true, bucket_size: 10000}}
    - {name: params, options: {overlap_grad_reduce: true, bucket_size: 10000, overlap_param_gather: true}}
  p2p:
    - null
    - {name: single, options: {batch_p2p_comm: false}}
    - {name: overlap, options: {batch_p2p_comm: false, overlap_p2p_comm: true}}
    - {name: deallocate, options: {deallocate_pipeline_outputs: true}}
  dispatcher:
    - null
    - {name: allgather, options: {moe_token_dispatcher_type: allgather}}
    - {name: overlap, options: {moe_token_dispatcher_type: alltoall, moe_shared_expert_overlap: true}}
  mean:
    - null
    - {name: microbatches, options: {calculate_per_token_loss: false}}
    - {name: collective, options: {calculate_per_token_loss: false, average_in_collective: true}}
  grad_reduce_in_fp32: [null, false]
  moe_router_dtype: [null, fp32]
  attention_softmax_in_fp32: [null, false]
  bias_dropout_fusion: [null, true]
