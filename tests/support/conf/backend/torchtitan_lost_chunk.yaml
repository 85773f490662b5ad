extends: stack_torchtitan
patches: {before_build: [planted_torchtitan.lose_last_chunk]}
