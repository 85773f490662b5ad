description: HF's layers in DeepSpeed's engine, AutoTP, Ulysses or pipeline
_target_: runners.backends.deepspeed.engine.DeepSpeedEngine
spec: runners.backends.deepspeed.spec.DeepSpeedSpec
packages: [deepspeed]
preload:
  - runners.backends.deepspeed.engine
  # The engine imports these late, which would cost each rank up to a second. Older releases lack some.
  - deepspeed.runtime.zero.muon.muon_optimizer
  - deepspeed.module_inject.auto_ep_config
  - deepspeed.module_inject.auto_ep_layer
  - deepspeed.runtime.quantization.config
# docs/engine-faults.md describes each, with the script that confirms it.
known_faults:
  - name: pipeline_clip
    reason: DeepSpeed's fp32 pipeline without ZeRO clips by the first stage's norm alone
    versions: {deepspeed: ">=0.19.2,<=0.20.4"}
    dtypes: [fp32]
    layout: [pp, "!zero"]
    options: {zero_optimization.stage: null}
    traits: [clips]
    checks: [step]
    max_error: 1.5
    workaround: {after_build: [runners.backends.deepspeed.workarounds.clip_by_all_stages]}
  - &unscaled
    name: unapplied_loss_scale
    reason: DeepSpeed's fp16 without ZeRO divides by a loss scale that it never applied
    versions: {deepspeed: ">=0.19.2,<=0.20.4"}
    dtypes: [fp16]
    layout: ["!zero"]
    options: {zero_optimization.stage: null, fp16.loss_scale: null}
    checks: [grads, step]
    max_error: 3
    workaround:
      after_build:
        - runners.backends.deepspeed.workarounds.apply_loss_scale
        - runners.backends.deepspeed.workarounds.skip_step_while_built # fp16 has that fault too
  # A pipeline's reload takes a fresh optimizer's step, which is held against the truth.
  - <<: *unscaled
    layout: [pp, "!zero"]
    checks: [reload]
  - name: step_while_built
    reason: DeepSpeed's 16-bit optimizer without ZeRO takes a step of its own while it is built
    versions: {deepspeed: ">=0.19.2,<=0.20.4"}
    dtypes: [bf16]
    layout: ["!pp", "!zero"]
    options: {zero_optimization.stage: null}
    traits: [adam, "!autocast"]
    checks: [step]
    max_error: 1.5
    workaround: {after_build: [runners.backends.deepspeed.workarounds.skip_step_while_built]}
  - &unmarked
    name: tp_clip
    reason: DeepSpeed's 16-bit optimizer without ZeRO clips by the norm of the first tp rank's shards alone
    versions: {deepspeed: ">=0.19.2,<=0.20.3"}
    dtypes: [bf16, fp16]
    layout: [tp, "!zero"]
    options: {zero_optimization.stage: null}
    traits: [clips]
    checks: [step]
    max_error: 1.5
    workaround: {after_build: [runners.backends.deepspeed.workarounds.mark_gradients_for_norm]}
  - <<: *unmarked
    name: tied_clip
    reason: DeepSpeed's fp16 pipeline without ZeRO counts a tied weight twice in the norm that it clips by
    dtypes: [fp16]
    layout: [pp, "!zero"]
    traits: [tied, clips]
  - &tied_accumulation
    name: tied_accumulation
    reason: DeepSpeed's pipeline does not sum a tied weight's gradient over its stages if ZeRO accumulates it in fp32
    versions: {deepspeed: "==0.20.3"}
    dtypes: [fp16]
    layout: [pp, zero1]
    options: {data_types.grad_accum_dtype: fp32}
    traits: [tied]
    checks: [grads, replicas, step, reload]
    max_error: .inf # replicas that differ have no ratio
    workaround: {after_build: [runners.backends.deepspeed.workarounds.sum_tied_accumulated_gradients]}
  - <<: *tied_accumulation
    dtypes: [bf16] # without offload, it has an optimizer of its own
    options: {data_types.grad_accum_dtype: fp32, zero_optimization.offload_optimizer.device: cpu}
  - &ulysses_mask
    name: ulysses_mask
    reason: DeepSpeed's Ulysses gives sdpa no mask, so attention crosses packed documents and a sliding window
    versions: {deepspeed: ">=0.20.3,<=0.20.4"}
    layout: [cp]
    traits: [packed]
    strict: false # the shipped backends bring an attention of their own, and flash attention needs no mask
    checks: [layers, logits, loss, grads, step, reload]
    max_error: 10
    workaround: {after_build: [runners.backends.deepspeed.workarounds.rebuild_mask_under_ulysses]}
  - <<: *ulysses_mask
    traits: [window, "!packed"]
  - name: ragged_fp8_blocks
    reason: transformers dequantizes block-fp8 in blocks of equal size, though the last one is smaller
    versions: {transformers: "==5.27.1"}
    traits: [ragged_blocks]
    layout: ["!pp"]
    checks: [weights, layers, logits, loss, grads, step, replicas, reload]
    max_error: .inf # weights that differ have no ratio
    crashes: true
    strict: false # the checkpoint may leave that matrix unquantized
    workaround: {before_build: [runners.backends.hf.block_scales.spread_block_scales]}
