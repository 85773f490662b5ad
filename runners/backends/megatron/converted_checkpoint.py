"""Loads a Megatron distributed checkpoint that someone else converted."""

import math
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factory_merges
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from torch import nn
from torch.distributed.checkpoint import TensorStorageMetadata

from runners.backends.megatron.config import ACTIVATION_FUNCTIONS
from runners.backends.megatron.parameter_map import checkpoint_metadata
from runners.backends.megatron.pickles import read_common_state, read_metadata
from runners.backends.megatron.saved_config import (
    SHAPE_FIELDS,
    differences,
    expected_config,
    read_saved_config,
)
from runners.backends.protocol import Setup

_MODEL_KEYS = ("embedding.", "decoder.", "output_layer.")
_CRUCIAL_FIELDS = ("layernorm_epsilon", "rotary_base", "activation_func")


class ConvertedCheckpoint:
    def __init__(self, folder: Path, setup: Setup) -> None:
        self.folder, self.setup = folder, setup
        metadata = read_metadata(folder, setup.cell.trust_pickles)
        self._common = read_common_state(folder, metadata, setup.cell.trust_pickles)
        self._tensors = {
            key: entry
            for key, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata) and key.startswith(_MODEL_KEYS)
        }

    def check_config(self) -> dict[str, Any]:
        """Report each field of the saved config that differs from what the Hugging Face model needs.

        Returns the differing values that the model can still be built with, so that it runs as it was saved.
        """
        saved, expected = read_saved_config(self.folder, self._common), expected_config(self.setup)
        notes, name = self.setup.notes, f"{self.folder.parent.name}/{self.folder.name}"
        if not saved.keys() & expected.keys():
            notes.note(f"No config is saved with {name}, so its config was not verified.")
        elif absent := [field for field in _CRUCIAL_FIELDS if field in expected and field not in saved]:
            notes.note(f"The config saved with {name} lacks {', '.join(absent)}: not verified.")
        different = differences(saved, expected, self.setup.traits.num_layers)
        for field in different:
            notes.object_to(
                f"config.{field}",
                f"the checkpoint has {field}={saved[field]}, and the HF model needs {expected[field]}",
            )
        return {
            field: saved[field]
            for field in different
            if field not in SHAPE_FIELDS
            and (field != "activation_func" or saved[field] in ACTIVATION_FUNCTIONS)
        }

    @torch.no_grad()
    def load(self, chunks: list[nn.Module]) -> None:
        """Load the weights through Megatron's `TorchDistLoadShardedStrategy`.

        `dist_checkpointing.load` is avoided because it would also unpickle the checkpoint's other objects.
        """
        layout = {
            **self._common.get("content_metadata", {}),
            "dp_cp_group": checkpoint_metadata()["dp_cp_group"],
            "non_homogeneous_layers": any(re.match(r"decoder\.layers\.\d", key) for key in self._tensors),
        }
        for parameter in (parameter for chunk in chunks for parameter in chunk.parameters()):
            # Start from NaN, so that a parameter that is never loaded cannot pass a check.
            parameter.fill_(math.nan)
        whole = {f"model{i}": chunk.sharded_state_dict(metadata=layout) for i, chunk in enumerate(chunks)}
        state, _, factories = load_preprocess(whole)
        state, _ = extract_matching_values(state, lambda value: isinstance(value, ShardedTensor))
        if self._has_other_tensors(list(nested_values(state))):
            return
        loaded = apply_factory_merges(TorchDistLoadShardedStrategy().load(state, self.folder), factories)
        for i, chunk in enumerate(chunks):
            for name, parameter in chunk.named_parameters():
                parameter.copy_(loaded[f"model{i}"][name])

    def _has_other_tensors(self, shards: list[ShardedTensor]) -> bool:
        on_ranks: list[Any] = [None] * dist.get_world_size()
        mine = {shard.key: (tuple(shard.global_shape), shard.allow_shape_mismatch) for shard in shards}
        dist.all_gather_object(on_ranks, mine)
        needed = {key: value for each in on_ranks for key, value in each.items()}
        problems = {}
        for key, (shape, is_padded) in needed.items():
            if key not in self._tensors:
                problems[key] = "the checkpoint has no such tensor"
            elif (found := tuple(self._tensors[key].size))[is_padded:] != shape[is_padded:]:
                problems[key] = f"the checkpoint's tensor has the shape {found}, not {shape}"
        for key in sorted(self._tensors.keys() - needed.keys()):
            if "_extra_state" not in key:
                self.setup.notes.object_to(key, "the checkpoint has a tensor that the HF model has not")
        for key, problem in problems.items():
            self.setup.notes.object_to(key, problem)
        dtypes = {str(entry.properties.dtype) for entry in self._tensors.values() if entry.size}
        if len(dtypes) == 1 and (dtype := dtypes.pop()) not in (str(self.setup.dtype), "torch.float32"):
            self.setup.notes.note(f"The checkpoint holds {dtype}, so it matches only weights exact in that.")
        return bool(problems)
