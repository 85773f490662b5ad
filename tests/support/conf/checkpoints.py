"""Saves a model as Megatron-LM, Megatron Bridge and NeMo 2 do, whole and spoilt in several ways."""

import dataclasses
import os
import pickle
import shutil
from argparse import Namespace
from enum import Enum
from pathlib import Path
from unittest.mock import patch

import torch
import yaml
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer import enums

from runners.backends.megatron.internals import fork_checkpoint_queue


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (self.path,)


def save(model, name, leave_out="nothing", rename=lambda key: key, extra=(), **common):
    root = Path(os.environ["SAVE_TO"])
    (folder := root / name / "iter_0000007").mkdir(parents=True)
    (root / name / "latest_checkpointed_iteration.txt").write_text("7\n")
    state = {key: value for key, value in model.sharded_state_dict().items() if leave_out not in key}
    for entry in state.values():
        entry.key = rename(entry.key)
    state |= {key: ShardedTensor.from_rank_offsets(key, torch.ones(8)) for key in extra}
    dist_checkpointing.save({"model": state, **common}, str(folder))
    return folder


def as_yaml(config):
    """Every field of a `TransformerConfig`, with each object written as Megatron Bridge writes it."""

    def encode(value):
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            return [encode(item) for item in value]
        return {"_call_": False, "_target_": f"torch.nn.functional.{getattr(value, '__name__', 'other')}"}

    return {field.name: encode(getattr(config, field.name)) for field in dataclasses.fields(config)}


def write_later_arguments(folder, arguments):
    """Adds a class that no installed release has, and a member that an installed enum lacks."""
    later = {name: Enum(name, {"later": 99}, module=enums.__name__) for name in ("LaterScope", "AttnBackend")}
    objects = {
        "later_scope": [later["LaterScope"].later],
        "attention_backend": later["AttnBackend"].later,
        "params_dtype": torch.float32,
        "ranks": frozenset({0}),
    }
    with patch.multiple(enums, create=True, **later):
        torch.save({"args": Namespace(**arguments, **objects)}, folder / "common.pt")


def save_variants(model):
    root = Path(os.environ["SAVE_TO"])
    fork_checkpoint_queue()
    if model.config.num_moe_experts:
        # Transformer Engine's spec does not fuse the norm before a router, so it keeps its own name.
        save(
            model,
            "te_experts",
            rename=lambda key: key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."),
        )
        return

    def copy(name, run_config=None):
        folder = shutil.copytree(bare, root / name)
        if run_config:
            (folder / "run_config.yaml").write_text(yaml.dump({"model": run_config}))
        return folder

    right = {"norm_epsilon": 1e-6, "rotary_base": 1000000, "swiglu": True, "num_layers": 4}
    fields, outer = as_yaml(model.config), {"rotary_base": 1000000, "rope_scaling_factor": 1.0}
    write_later_arguments(save(model, "whole"), right)
    bare = save(model, "bare")
    save(model, "incomplete", leave_out="linear_qkv.bias")
    save(model, "adapter", extra=["decoder.layers.mlp.linear_fc1.adapter.linear_in.weight"])
    save(model, "value_head", extra=["value_head.weight"])
    write_later_arguments(copy("wrong_base"), right | {"rotary_base": 10000})
    write_later_arguments(copy("offset"), right | {"glu_linear_offset": 1.0})
    copy("bridge_epsilon", {"layernorm_epsilon": 1.1e-6})
    copy("nested_epsilon", outer | {"transformer": fields | {"layernorm_epsilon": 1.1e-6}})
    copy("clamped", outer | fields | {"activation_func_clamp_value": 0.5, "house_scale": 2})
    copy("unknown_field", outer | fields | {"house_scale": 2})
    copy("not_buildable", {"layernorm_zero_centered_gamma": True, "attn_logit_softcapping": 30.0})
    copy("unreadable", {"language_model": fields})

    nemo = save(model, "nemo", rename=lambda key: f"module.{key}").rename(root / "nemo" / "weights")
    (nemo.parent / "context").mkdir()
    (nemo.parent / "context" / "model.yaml").write_text(yaml.dump({"config": outer | fields}))

    torch.save({"args": MakesFolder(str(root / "ran"))}, copy("code_in_args") / "common.pt")
    (copy("code_in_metadata") / ".metadata").write_bytes(pickle.dumps(MakesFolder(str(root / "ran"))))
    model.decoder.layers[2].mlp.linear_fc2.weight.data[3, 5] += 2**-10
    save(model, "corrupted", args=Namespace(**right))
