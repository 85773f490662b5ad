"""litgpt 0.5.13 fine-tunes on the mean of microbatch means, so its gradient depends on `micro_batch_size`."""

import json
import tempfile
from pathlib import Path

import torch
from litgpt import GPT, Config
from litgpt.args import TrainArgs
from litgpt.data import JSON
from litgpt.finetune.full import setup
from litgpt.utils import save_config
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.optim.optimizer import register_optimizer_step_pre_hook


class Stepped(Exception):
    pass


def write_checkpoint_and_data(folder):
    config = Config(vocab_size=4, padded_vocab_size=4, n_layer=1, n_embd=16, n_head=2)
    save_config(config, folder)
    torch.manual_seed(0)
    torch.save(GPT(config).state_dict(), folder / "lit_model.pth")
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "end": 1, "yes": 2, "no": 3}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "", "eos_token": "end"}))
    rows = [{"instruction": "?", "output": output} for output in ("yes", "no " * 30)]
    (folder / "data").mkdir()
    for split in ("train", "val"):
        (folder / "data" / f"{split}.json").write_text(json.dumps(rows))


def stop_with_gradient(optimizer, *_):
    raise Stepped(torch.cat([weight.grad.flatten() for weight in optimizer.param_groups[0]["params"]]))


def gradient(folder, micro_batch_size):
    """Of one step on both rows."""
    train = TrainArgs(global_batch_size=2, micro_batch_size=micro_batch_size, epochs=1)
    data = JSON(folder / "data", mask_prompt=True, num_workers=0)
    try:
        setup(folder, folder / "out", precision="32-true", data=data, train=train)
    except Stepped as step:
        return step.args[0]
    raise RuntimeError("it took no step")


register_optimizer_step_pre_hook(stop_with_gradient)
with tempfile.TemporaryDirectory() as name:
    write_checkpoint_and_data(Path(name))
    together, apart = (gradient(Path(name), size) for size in (2, 1))
change = (apart - together).norm() / together.norm()
print(f"the gradient's change when a step is split in two: right: 0.000  litgpt: {change:.3f}")
