extends: stack_torchtitan
patches: {before_build: [planted_torchtitan.attend_across_documents]}
