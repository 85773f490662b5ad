description: megatron-core's GPTModel with the local layer spec, under its own schedule
_target_: runners.backends.megatron.engine.MegatronEngine
spec: runners.backends.megatron.spec.MegatronSpec
packages: [megatron-core]
preload: [runners.backends.megatron.engine]
accumulate_in_fp32: true
# docs/engine-faults.md describes each, with the script that confirms it.
known_faults:
  - reason: Megatron's interleaved training at pp2 swaps activations and gradients when it batches its sends
    versions: {megatron-core: ">=0.15.0,<=0.16.1"}
    layout: [pp2, vp]
    options: {batch_p2p_comm: null, overlap_p2p_comm: null}
    checks: [loss, grads, step]
    max_error: 1.0e+4 # what is swapped in has no relation to the truth
    workaround: {after_build: [runners.backends.megatron.internals.send_activations_first]}
  - reason: Megatron's sliding window discards the attention mask
    versions: {megatron-core: ">=0.15.0,<=0.16.1"}
    traits: [window, masked]
    checks: [layers, logits, loss, grads, step, reload]
    max_error: 10
    workaround: {after_build: [runners.backends.megatron.workarounds.keep_mask_under_window]}
  - reason: Megatron's distributed optimizer restores one step counter that all parameters of torch's Adam then share
    versions: {megatron-core: ">=0.15.0,<=0.21.0"}
    without: [transformer-engine, apex] # with either, it uses their Adam
    layout: [zero1]
    checks: [reload]
    max_error: 1.5
    workaround: {after_build: [runners.backends.megatron.internals.unshare_adam_steps]}
