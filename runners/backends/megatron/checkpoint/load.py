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

from runners.backends.megatron.checkpoint import config_fields
from runners.backends.megatron.checkpoint.pickles import read_common_state, read_metadata
from runners.backends.megatron.checkpoint.saved_config import SavedConfig, read_saved_configs
from runners.backends.megatron.model.config import ACTIVATION_FUNCTIONS, sort_options, transformer_config
from runners.backends.megatron.model.parameter_map import checkpoint_metadata, model_state, unfused_key
from runners.backends.protocol import Setup
from runners.errors import first_few
from runners.notes import not_tested

_MODEL_KEYS = ("embedding.", "decoder.", "output_layer.")
_TRAINING_STATE = re.compile(r"optimizer|rng_state|rerun_state|_extra_state")
_CRUCIAL_FIELDS = ("layernorm_epsilon", "rotary_base", "activation_func")
# The saved values that the model is built with. Any other field may add, drop or reshape a tensor, or need
# layers that are not installed, and such a model could not be compared with the Hugging Face model.
_APPLIED_FIELDS = frozenset(
    {"layernorm_epsilon", "activation_func", "glu_linear_offset", "activation_func_clamp_value"}
    | {"rotary_base", "rotary_percent", "rotary_interleaved", "no_rope_freq", "seq_len_interpolation_factor"}
    | {"rope_scaling", "rope_scaling_factor", "window_size", "window_attn_skip_freq", "softmax_scale"}
    | {"apply_residual_connection_post_layernorm", "moe_router_topk", "moe_router_pre_softmax"}
    | {"moe_router_score_function", "moe_router_topk_scaling_factor"}
)


class ConvertedCheckpoint:
    def __init__(self, folder: Path, setup: Setup) -> None:
        self.folder = folder
        self.setup = setup
        self._name = f"{folder.parent.name}/{folder.name}"
        metadata = read_metadata(folder, setup.cell.trust_pickles)
        self._common = read_common_state(folder, metadata, setup.cell.trust_pickles)
        tensors = {
            key: entry
            for key, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata) and not _TRAINING_STATE.search(key)
        }
        self._tensors = {
            key: entry for key, entry in tensors.items() if _plain_key(key).startswith(_MODEL_KEYS)
        }
        self._outside_model = sorted(tensors.keys() - self._tensors.keys())

    def check_config(self) -> dict[str, Any]:
        """Report each field of the saved config that differs from what the Hugging Face model needs.

        Returns the differing values that the model can still be built with, so that it runs as it was saved.
        """
        configs = read_saved_configs(self.folder, self._common)
        expected = config_fields.expected_config(self.setup.traits)
        saved = {field: value for config in reversed(configs) for field, value in config.fields.items()}
        self._note_unverified(configs, saved, expected)
        applied: dict[str, Any] = {}
        different = config_fields.differences(saved, expected)
        for field in different:
            self.setup.notes.object_to(
                f"config.{field}",
                f"the checkpoint has {field}={saved[field]}, and the HF model needs {expected[field]}",
            )
            if field in _APPLIED_FIELDS and self._can_build_with(applied | {field: saved[field]}):
                applied[field] = saved[field]
        if left := [field for field in different if field not in applied]:
            self.setup.notes.note(f"The model ran with the HF model's {_listed(left)}, not the checkpoint's.")
        return applied

    def _note_unverified(
        self, configs: list[SavedConfig], saved: dict[str, Any], expected: dict[str, Any]
    ) -> None:
        name = self._name
        if not configs:
            self._note_untested(f"No config is saved with {name}, so its config was not verified.")
        for config in configs:
            origin = f"the {config.source} of {name}"
            if not config.fields.keys() & expected.keys():
                self._note_untested(f"No model setting could be read from {origin}: not verified.")
            elif unknown := config_fields.unknown_fields(config.fields, config.has_training_flags):
                values = _listed([f"{field}={config.fields[field]}" for field in unknown])
                self._note_untested(
                    f"The {config.source} of {name} sets {values}, unknown to matrix: not verified."
                )
                self.setup.notes.doubts.append(
                    f"{origin} sets {values}, which may change the output and is unknown to matrix. "
                    "If it does not, remove it from a copy of that config"
                )
        absent = [field for field in _CRUCIAL_FIELDS if field in expected and field not in saved]
        if absent and saved.keys() & expected.keys():
            self._note_untested(f"The config saved with {name} lacks {_listed(absent)}: not verified.")
        if recipe := [f"{field}={saved[field]}" for field in config_fields.recipe_fields(saved)]:
            self.setup.notes.note(
                f"{name} was trained with {_listed(recipe)}. The cell follows its own recipe instead."
            )

    def _note_untested(self, text: str) -> None:
        self.setup.notes.note(not_tested(text))

    def _can_build_with(self, values: dict[str, Any]) -> bool:
        """Megatron refuses some pairs, such as `glu_linear_offset` with the fused SwiGLU."""
        if values.get("activation_func", "silu") not in ACTIVATION_FUNCTIONS:
            return False
        try:
            transformer_config(self.setup, self.setup.layout, sort_options(values | self.setup.options))
        except (AssertionError, TypeError, ValueError):
            return False
        return True

    @torch.no_grad()
    def load(self, chunks: list[nn.Module]) -> None:
        """Load the weights through Megatron's `TorchDistLoadShardedStrategy`.

        `dist_checkpointing.load` is avoided because it would also unpickle the checkpoint's other objects.
        """
        layout = {
            **(self._common.get("content_metadata") or {}),
            "dp_cp_group": checkpoint_metadata()["dp_cp_group"],
            "non_homogeneous_layers": any(re.search(r"decoder\.layers\.\d", key) for key in self._tensors),
        }
        for parameter in nn.ModuleList(chunks).parameters():
            # Start from NaN, so that a parameter that is never loaded cannot pass a check.
            parameter.fill_(math.nan)
        state, _, factories = load_preprocess(model_state(chunks, layout))
        state, _ = extract_matching_values(state, lambda value: isinstance(value, ShardedTensor))
        shards = list(nested_values(state))
        stored_keys = {_plain_key(key): key for key in self._tensors}
        for shard in shards:
            # A tensor that is stored under two names is loaded from one, and the other is reported.
            if shard.key not in self._tensors:
                shard.key = stored_keys.get(_plain_key(shard.key), shard.key)
        if self._has_other_tensors(shards):
            return
        loaded = apply_factory_merges(TorchDistLoadShardedStrategy().load(state, self.folder), factories)
        for i, chunk in enumerate(chunks):
            for name, parameter in chunk.named_parameters():
                parameter.copy_(loaded[f"model{i}"][name])

    def _has_other_tensors(self, shards: list[ShardedTensor]) -> bool:
        on_ranks: list[Any] = [None] * dist.get_world_size()
        mine = {shard.key: (tuple(shard.global_shape), shard.allow_shape_mismatch) for shard in shards}
        dist.all_gather_object(on_ranks, mine)
        needed = {key: value for shapes in on_ranks for key, value in shapes.items()}
        problems = {}
        for key, (shape, is_padded) in needed.items():
            if key not in self._tensors:
                problems[key] = "the checkpoint has no such tensor"
                continue
            found = tuple(self._tensors[key].size)
            first_dim = 1 if is_padded else 0
            if found[first_dim:] != shape[first_dim:]:
                problems[key] = f"the checkpoint's tensor has the shape {found}, not {shape}"
        for key in sorted(self._tensors.keys() - needed.keys()):
            self.setup.notes.object_to(key, "the checkpoint has a tensor that the HF model has not")
        for key, problem in problems.items():
            self.setup.notes.object_to(key, problem)
        if outside := [key for key in self._outside_model if key not in needed]:
            self._note_untested(f"{self._name} also holds {_listed(outside)}: not loaded, and not verified.")
        dtypes = {str(entry.properties.dtype) for entry in self._tensors.values() if entry.size}
        if len(dtypes) == 1 and (dtype := dtypes.pop()) not in (str(self.setup.dtype), "torch.float32"):
            self.setup.notes.note(f"The checkpoint holds {dtype}, so it matches only weights exact in that.")
        return bool(problems)


def _plain_key(key: str) -> str:
    # NeMo 2 saves the model under the names of the modules that wrap it.
    return unfused_key(re.sub(r"^((module|model)\.)+", "", key))


def _listed(items: list[str]) -> str:
    return first_few([item[:80] for item in items], 12)
