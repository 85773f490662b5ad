description: hf with Liger's Triton kernels; `make kernels` installs them
extends: hf
spec: runners.backends.hf.kernel_specs.LigerSpec
packages: [liger-kernel]
preload: [runners.backends.hf.liger]
patches: {after_build: [runners.backends.hf.liger.apply_liger]}
must_call: [liger_kernel.ops.rms_norm.LigerRMSNormFunction]
