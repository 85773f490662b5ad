description: Megatron's tensor-parallel layers in DeepSpeed's pipeline
_target_: runners.backends.megatron_deepspeed.MegatronDeepSpeedEngine
spec: runners.backends.deepspeed.spec.MegatronDeepSpeedSpec
packages: [megatron-core, deepspeed]
preload: [runners.backends.megatron_deepspeed, deepspeed.runtime.zero.muon.muon_optimizer]
# Those of its two engines. docs/engine-faults.md describes each.
known_faults:
  - name: pipeline_clip
    reason: DeepSpeed's fp32 pipeline without ZeRO clips by the first stage's norm alone
    versions: {deepspeed: ">=0.19.2,<=0.20.4"}
    dtypes: [fp32]
    layout: [pp]
    options: {zero_optimization.stage: null}
    traits: [clips]
    checks: [step]
    max_error: 1.5
    workaround: {after_build: [runners.backends.deepspeed.workarounds.clip_by_all_stages]}
  - name: unapplied_loss_scale
    reason: DeepSpeed's fp16 without ZeRO divides by a loss scale that it never applied
    versions: {deepspeed: ">=0.19.2,<=0.20.4"}
    dtypes: [fp16]
    options: {zero_optimization.stage: null, fp16.loss_scale: null}
    checks: [grads, step, reload]
    max_error: 3
    workaround:
      after_build:
        - runners.backends.deepspeed.workarounds.apply_loss_scale
        - runners.backends.deepspeed.workarounds.skip_step_while_built # fp16 has that fault too
  - &unmarked
    name: tp_clip
    reason: DeepSpeed's 16-bit optimizer without ZeRO clips by the norm of the first tp rank's shards alone
    versions: {deepspeed: ">=0.19.2,<=0.20.3"}
    dtypes: [fp16]
    layout: [tp]
    options: {zero_optimization.stage: null}
    traits: [clips]
    checks: [step]
    max_error: 1.5
    workaround: {after_build: [runners.backends.deepspeed.workarounds.mark_gradients_for_norm]}
  - <<: *unmarked
    name: tied_clip
    reason: DeepSpeed's fp16 pipeline without ZeRO counts a tied weight twice in the norm that it clips by
    layout: [pp]
    traits: [tied, clips]
  - name: window_mask
    reason: Megatron's sliding window discards the attention mask
    versions: {megatron-core: ">=0.15.0,<=0.16.1"}
    traits: [window, masked]
    checks: [layers, logits, loss, grads, step, reload]
    max_error: 10
    workaround: {after_build: [runners.backends.megatron.workarounds.keep_mask_under_window]}
