extends: stack_trl_dpo
patches: {before_build: [planted_trl.raise_beta]}
