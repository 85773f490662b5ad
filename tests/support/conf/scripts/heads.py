"""transformers' wrappers and heads, and a second model beside the first: `heads.py MODEL DTYPE HABIT...`."""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

folder, dtype, habits = sys.argv[1], getattr(torch, sys.argv[2]), set(sys.argv[3:])
is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
data = torch.Generator().manual_seed(torch.initial_seed())
if is_distributed:
    dist.init_process_group("gloo")


def load(kind=transformers.AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder, dtype=torch.float32, **options).train()


def load_scorer(num_labels=1):
    return load(transformers.AutoModelForSequenceClassification, num_labels=num_labels, pad_token_id=0)


def inside_a_multimodal_model(text):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.SiglipVisionConfig(**sizes, image_size=8, patch_size=4)
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    whole = transformers.Gemma3ForConditionalGeneration(config).train()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole


def own_loss(ids):
    return F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())


def loss_of(ids):
    if "reward" in habits:
        chosen, rejected = model(ids).logits.float().chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()
    if "reference" in habits:  # which gets gradients that no optimizer takes
        return own_loss(ids) + 0 * reference(ids).logits.mean()
    return model(ids, labels=ids).loss


if "reward" in habits:
    model = load_scorer()
elif "tp" in habits:
    model = load(tp_plan="auto")
    data.manual_seed(0)
else:
    model = load()
if "multimodal" in habits:
    model = inside_a_multimodal_model(model)
if "resized" in habits:
    model.resize_token_embeddings(300, mean_resizing=False)
if "redrawn" in habits:
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.02)
if "halved" in habits:
    model.model.layers[1].mlp.down_proj.weight.register_hook(lambda gradient: gradient / 2)
reference = copy.deepcopy(model) if "reference" in habits else None
vocab_size = len(model.get_input_embeddings().weight) if "resized" in habits else 250
if "fsdp1" in habits:
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
elif is_distributed and "tp" not in habits:
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
if "critic" in habits:
    critic = load_scorer()
    critic_optimizer = torch.optim.AdamW(critic.parameters(), lr=1e-3)

for _ in range(20):
    ids = torch.randint(3, vocab_size, (12, 24), generator=data)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = loss_of(ids)
    loss.backward()
    if "critic" in habits:
        (critic(ids).logits - 1).square().mean().backward()
        critic_optimizer.step()
        critic.zero_grad()
    optimizer.step()
    optimizer.zero_grad()
