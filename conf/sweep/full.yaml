description: Every sweep of miniatures
sweeps: [qwen2, families, layouts, ulysses, moe, inputs]
