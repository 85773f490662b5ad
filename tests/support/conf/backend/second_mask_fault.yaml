extends: megatron
patches: {after_build: [second_faults.shift_masked_rows]}
accept_faults: [window_mask]
