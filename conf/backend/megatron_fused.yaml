description: megatron with its fused activation, bias and cross-entropy kernels, and any others that are installed
extends: megatron
_target_: runners.backends.megatron.fused.FusedEngine
spec: runners.backends.megatron.spec.MegatronSpec
preload: [runners.backends.megatron.fused]
# docs/engine-faults.md describes it, with the script that confirms it.
known_faults:
  - name: fused_loss
    reason: Megatron's fused cross entropy rounds its gradient to bf16
    versions: {megatron-core: ">=0.15.0,<=0.16.1"}
    dtypes: [fp32]
    options: {cross_entropy_loss_fusion: null}
    checks: [grads, step]
    max_error: 0.02
    workaround: {after_build: [runners.backends.megatron.workarounds.unround_fused_loss_gradient]}
