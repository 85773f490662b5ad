description: The sweeps of the plain families, their layouts and their inputs
sweeps: [qwen2, families, layouts, ulysses, moe, inputs]
