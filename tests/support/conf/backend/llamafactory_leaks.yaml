extends: stack_llamafactory
patches: {before_build: [planted_llamafactory.leak_packed_documents]}
