description: transformers with sdpa; its own tensor and expert parallelism, DDP and FSDP2
_target_: runners.backends.hf.engine.HfEngine
spec: runners.backends.hf.spec.HfSpec
preload: [runners.backends.hf.engine]
# docs/engine-faults.md describes each, with the script that confirms it.
known_faults:
  - &qk_norm
    name: qk_norm_accumulation
    reason: transformers' tensor parallelism sums the accumulated gradient of a QK-norm again at each backward pass
    versions: {transformers: "==5.27.1"}
    layout: [tp, "!dp"] # with dp, FSDP2 takes the gradient away after each backward pass
    traits: [qk_norm, accumulates]
    checks: [grads, step]
    max_error: 12
    workaround: {after_build: [runners.backends.hf.workarounds.sum_qk_norm_gradients_once]}
  - <<: *qk_norm
    layout: []
    reload_layout: [tp, "!dp"]
    checks: [reload]
  - &unplanned_norm
    name: unplanned_qk_norm
    reason: transformers' tensor-parallel plan for GLM-4.5 leaves out the QK-norms, so their gradients are not summed
    versions: {transformers: "==5.27.1"}
    config: {model_type: glm4_moe, use_qk_norm: true}
    layout: [tp]
    checks: [grads, step, replicas, reload]
    max_error: .inf # replicas that differ have no ratio
    workaround: {after_build: [runners.backends.hf.workarounds.sum_unplanned_qk_norm_gradients]}
  - <<: *unplanned_norm
    layout: ["!tp"]
    reload_layout: [tp]
    checks: [reload]
    max_error: 3
  - name: expert_divide
    reason: In fp16, torch's FSDP2 divides the gradients of experts that lie whole on one rank twice
    versions: {torch: ">=2.13,<=2.14.1"}
    dtypes: [fp16]
    traits: [whole_experts]
    checks: [grads, step]
    max_error: 1
    workaround: {after_build: [runners.backends.hf.workarounds.divide_expert_gradients_once]}
  - &block_scales
    name: ragged_fp8_blocks
    reason: transformers dequantizes block-fp8 in blocks of equal size, though the last one is smaller
    versions: {transformers: "==5.27.1"}
    traits: [ragged_blocks]
    checks: [weights, layers, logits, loss, grads, step, replicas, reload, decode]
    max_error: .inf # weights that differ have no ratio
    crashes: true
    strict: false # the checkpoint may leave that matrix unquantized
    workaround: {before_build: [runners.backends.hf.block_scales.spread_block_scales]}
  - &split_blocks
    <<: *block_scales
    name: split_fp8_blocks
    reason: transformers splits a block-fp8 matrix and its scales over the ranks alike, even within a block
    traits: [split_blocks]
    layout: [tp]
  - <<: *split_blocks
    layout: [zero3]
