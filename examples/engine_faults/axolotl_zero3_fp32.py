"""With the "auto" of Axolotl's own zero3.json, a run that asks for bf16 computes in fp32.

Axolotl loads the model before `TrainingArguments` can fill that in, and DeepSpeed takes it for false.
"""

from ranks import run_ranks, start_deepspeed  # isort: skip

import tempfile

import deepspeed
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 16}
ZERO = {"train_batch_size": 1, "zero_optimization": {"stage": 3}}


def dtype_of_logits(enabled, folder):
    held = HfTrainerDeepSpeedConfig(ZERO | {"bf16": {"enabled": enabled}})  # as in `setup_deepspeed_env`
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    filled_in = held.config | {"bf16": {"enabled": True}}  # by the Trainer, later
    optimizer = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=filled_in)[0]
    return engine(input_ids=torch.arange(8)[None]).logits.dtype


def both_dtypes():
    start_deepspeed()
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("llama", num_hidden_layers=1, **SIZES)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return dtype_of_logits(True, folder), dtype_of_logits("auto", folder)


given, auto = run_ranks(both_dtypes, 1)
print(f"the logits' dtype: true: {given}  auto: {auto}")
