extends: stack_bridge_sft
patches: {before_build: [planted_bridge.swap_keys_and_values]}
