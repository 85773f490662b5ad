description: Nine training frameworks, each from its maker's release; `make stacks` installs them
sweeps:
  - stack_trl
  - stack_llamafactory
  - stack_swift
  - stack_axolotl
  - stack_litgpt
  - stack_torchtitan
  - stack_megatron_lm
  - stack_bridge
  - stack_verl
