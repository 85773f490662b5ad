"""Under tp, each backward pass sums the QK-norms' whole accumulated gradient over the ranks again."""

from ranks import run_ranks  # isort: skip

import tempfile

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.distributed import DistributedConfig


def growth_on_second_pass(folder, tp):
    model = Qwen3ForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=tp))
    ids, norms = torch.randint(50, (1, 8)), []
    for _ in range(2):
        model(ids, labels=ids).loss.backward()
        norms.append(model.model.layers[0].self_attn.q_norm.weight.grad.norm().item())
    return norms[1] / norms[0]


with tempfile.TemporaryDirectory() as folder:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    Qwen3ForCausalLM(Qwen3Config(num_hidden_layers=1, vocab_size=50, **sizes)).save_pretrained(folder)
    one, two = (run_ranks(growth_on_second_pass, tp, folder, tp) for tp in (1, 2))
print(f"gradient after two equal passes, over one: right: 2.000  tp1: {one:.3f}  tp2: {two:.3f}")
