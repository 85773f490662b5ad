description: hf with flash-linear-attention's Triton kernels in its delta nets; `make kernels` installs them
extends: hf
spec: runners.backends.hf.kernel_specs.FlaSpec
packages: [fla-core]
preload: [fla.ops.gated_delta_rule]
must_call: [fla.ops.gated_delta_rule.chunk.ChunkGatedDeltaRuleFunction]
