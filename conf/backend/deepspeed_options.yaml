description: deepspeed, with a row for each mix of the options that teams commonly set
extends: deepspeed
vary:
  reduce:
    - null
    - {name: overlap, options: {zero_optimization.overlap_comm: true}}
    - {name: scattered, options: {zero_optimization.contiguous_gradients: false}}
    - {name: allreduce, options: {zero_optimization.reduce_scatter: false}}
    - {name: round_robin, options: {zero_optimization.round_robin_gradients: true}}
  buckets:
    - null
    - {name: small, options: {zero_optimization.reduce_bucket_size: 5000}}
    - {name: subgroups, options: {zero_optimization.sub_group_size: 20000}}
    - {name: persistent, options: {zero_optimization.stage3_param_persistence_threshold: 5000}}
  offload:
    - null
    - name: optimizer
      options: {zero_optimization.offload_optimizer.device: cpu, zero_force_ds_cpu_optimizer: false}
    - name: params
      options:
        zero_optimization: {offload_optimizer.device: cpu, offload_param.device: cpu}
        zero_force_ds_cpu_optimizer: false
  recompute:
    - null
    - {name: blocks, options: {pipeline.activation_checkpoint_interval: 1, pipeline.use_reentrant: false}}
  communication_data_type: [null, fp32]
  data_types.grad_accum_dtype: [null, fp32]
  gradient_predivide_factor: [null, 2]
