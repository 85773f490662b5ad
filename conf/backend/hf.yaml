description: transformers with sdpa; its own tensor and expert parallelism, DDP and FSDP2
_target_: runners.backends.hf.engine.HfEngine
preload: [runners.backends.hf.engine]
# docs/engine-faults.md describes each, with the script that confirms it.
known_faults:
  - reason: transformers' tensor parallelism sums the accumulated gradient of a QK-norm again at each backward pass
    versions: {transformers: "==5.27.1"}
    layout: [tp]
    traits: [qk_norm, accumulates]
    checks: [grads, step]
    max_error: 12
    way_round: {input: {microbatches: 1}}
