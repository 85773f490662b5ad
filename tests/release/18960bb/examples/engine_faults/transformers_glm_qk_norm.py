"""GLM-4.5's tensor-parallel plan leaves out the QK-norms, so each rank keeps only its heads' gradient."""

from ranks import run_ranks  # isort: skip

import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}


def gradient(folder, tp):
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=tp))
    ids = torch.arange(8)[None]
    model(ids, labels=ids).loss.backward()
    return model.model.layers[0].self_attn.q_norm.weight.grad


def error(model_type, **fields):
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model(model_type, num_hidden_layers=1, vocab_size=50, **SIZES, **fields)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        whole, split = (run_ranks(gradient, tp, folder, tp) for tp in (1, 2))
    return ((split - whole).norm() / whole.norm()).item()


glm, qwen = error("glm4_moe", use_qk_norm=True), error("qwen3")
print(f"gradient's error at tp2: right: 0.000  GLM-4.5: {glm:.3f}  Qwen3: {qwen:.3f}")
