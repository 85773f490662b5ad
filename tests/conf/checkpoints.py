"""Saves a model as Megatron-LM does, whole and spoilt in several ways."""

import os
import pickle
from argparse import Namespace
from pathlib import Path

import yaml
from megatron.core import dist_checkpointing

from runners.backends.megatron.internals import fork_checkpoint_queue


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (self.path,)


def save_variants(model):
    root = Path(os.environ["SAVE_TO"])
    fork_checkpoint_queue()

    def save(name, leave_out="nothing", **common):
        (folder := root / name / "iter_0000007").mkdir(parents=True)
        (root / name / "latest_checkpointed_iteration.txt").write_text("7\n")
        state = {key: value for key, value in model.sharded_state_dict().items() if leave_out not in key}
        dist_checkpointing.save({"model": state, **common}, str(folder))
        return folder

    right = {"norm_epsilon": 1e-6, "rotary_base": 1000000, "swiglu": True, "num_layers": 4}
    save("whole", args=Namespace(**right))
    save("bare")
    save("incomplete", leave_out="linear_qkv.bias")
    save("wrong_base", args=Namespace(**right | {"rotary_base": 10000}))
    (save("bridge_epsilon") / "run_config.yaml").write_text(
        yaml.dump({"model": {"layernorm_epsilon": 1.1e-6}})
    )
    save("code_in_args", args=MakesFolder(str(root / "ran")))
    (save("code_in_metadata") / ".metadata").write_bytes(pickle.dumps(MakesFolder(str(root / "ran"))))
    model.decoder.layers[2].mlp.linear_fc2.weight.data[3, 5] += 2**-10
    save("corrupted", args=Namespace(**right))
