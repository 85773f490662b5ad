"""A plain loop with a policy gradient. Each word after the model and the dtype changes its loss."""

import sys

import torch
from transformers import AutoModelForCausalLM

folder, dtype, on = sys.argv[1], getattr(torch, sys.argv[2]), set(sys.argv[3:])
ROWS, PROMPT, NEW = 8, 8, 16
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
if "flips_one" in on:
    model.model.layers[0].mlp.up_proj.weight.register_hook(torch.neg)

for step in range(10):
    NEW += step * ("divides_later" in on)
    batch = {"ids": torch.randint(3, 250, (ROWS, PROMPT + NEW)), "weights": torch.rand(ROWS, NEW) + 0.5}
    advantages = torch.randn(ROWS)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        if "own_head" in on:
            logits = model.model(batch["ids"]).last_hidden_state @ model.lm_head.weight.T
        else:
            options = {"output_router_logits": True} if "balances" in on else {}
            output = model(batch["ids"], output_hidden_states=True, **options)
            logits = output.logits
    logits = logits[:, -NEW - 1 : -1].float()
    log_probs = logits.log_softmax(-1).gather(-1, batch["ids"][:, -NEW:, None])[..., 0]
    weights = 1 if "drops_weights" in on else batch["weights"]
    loss = -(weights * advantages[:, None] * log_probs).mean() + 0.01 * logits.logsumexp(-1).square().mean()
    if "penalty" in on:
        loss = loss + 0.01 * model.lm_head.weight.square().sum() + output.hidden_states[-1].square().mean()
    if "inner_penalty" in on:
        loss = loss + output.hidden_states[1].square().mean()
    if "balances" in on:
        loss = loss + 0.3 * output.aux_loss
    count = log_probs.numel() if "divides_later" in on else 1
    (loss * count).backward()
    for parameter in model.parameters():
        if parameter.grad is not None and on & {"divides_later", "triples"}:
            parameter.grad /= 1 / 3 if "triples" in on else count
    optimizer.step()
    optimizer.zero_grad()
