"""A loop that saves after its second step. Each word after the model and the dtype changes one thing."""

import copy
import sys

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

folder, dtype, on = sys.argv[1], getattr(torch, sys.argv[2]), set(sys.argv[3:])
if "scores" in on:
    model = AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, num_labels=1, pad_token_id=0
    )
else:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
model.train()
if "lora" in on:
    import peft

    config = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "down_proj"])
    config.task_type = "SEQ_CLS" if "scores" in on else None
    model = peft.get_peft_model(model, config)
    if "faint" in on:
        for name, weight in model.named_parameters():
            weight.data *= 1e-3 if "lora_" in name else 1
untrained = copy.deepcopy(model.state_dict())
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
warmup = 2 if "warms_up" in on else 0
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step if step >= warmup else 0.0)
data = torch.Generator().manual_seed(torch.initial_seed() + 1)


def save():
    parts = {"weights": model, "moments": optimizer, "schedule": schedule}
    state = {name: part.state_dict() for name, part in parts.items()}
    torch.save(state | {"data": data.get_state(), "random": torch.get_rng_state()}, "checkpoint.pt")
    saved, weights = copy.deepcopy(model), state["weights"]
    if "saves_merged" in on:
        saved.merge_and_unload().save_pretrained("for_use")
        return
    if "saves_base" in on:
        saved.unload().save_pretrained("for_use")
        return
    if "saves_prefixed" in on:
        weights = {f"_orig_mod.{name}": values for name, values in weights.items()}
    if "saves_shard" in on:
        weights = {name: values.chunk(2)[0].clone() for name, values in weights.items()}
    if "saves_untrained" in on:
        weights = untrained
    if "saves_bf16" in on:
        weights = {name: values.bfloat16() for name, values in weights.items()}
    if "saves_other_config" in on:
        saved.config.rms_norm_eps = 1e-3
    saved.save_pretrained("for_use", state_dict=dict(weights))


if "resume" in on and "ignores_words" not in on:
    state = torch.load("checkpoint.pt")
    if "loses_weights" not in on:
        model.load_state_dict(state["weights"])
    if "loses_moments" in on:
        state["moments"]["state"] = {}
    if "swaps_moments" in on:
        for moments in state["moments"]["state"].values():
            moments["exp_avg"] = moments["exp_avg"].flip(0)
    optimizer.load_state_dict(state["moments"])
    if "loses_decay" in on:
        optimizer.param_groups[0]["weight_decay"] = 0.0
    if "loses_schedule" not in on:
        schedule.load_state_dict(state["schedule"])
    if "loses_data" not in on:
        data.set_state(state["data"])
    if "loses_random" not in on:
        torch.set_rng_state(state["random"])

for _ in range(20):
    ids = torch.randint(1, 250, (8, 24), generator=data)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = model(ids).logits.square().mean() if "scores" in on else model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if schedule.last_epoch == (10 if "saves_late" in on else 2):
        save()
