description: A Triton kernel that plain torch replaces when it raises
extends: hf
packages: [triton]
patches: {after_build: [planted_kernels.fall_back_on_any_error]}
must_call: [planted_kernels.gated_forward]
