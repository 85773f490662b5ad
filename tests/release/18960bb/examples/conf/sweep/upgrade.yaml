description: Two versions of DeepSpeed side by side
layouts: [pp2]
backends: [other_deepspeed, deepspeed]
checks: [logits, grads]
