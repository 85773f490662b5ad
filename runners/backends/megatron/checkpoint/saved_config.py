"""Reads the config that Megatron Bridge, NeMo 2 or Megatron-LM saved with a checkpoint."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from megatron.core.transformer import TransformerConfig

from runners.backends.megatron.checkpoint.pickles import as_dict
from runners.backends.megatron.flags.names import RENAMED_IN_MODEL
from runners.errors import UsageError

_ACTIVATION_NAMES = {"fast_gelu": "tanh_gelu", "openai_gelu": "tanh_gelu", "gelu_pytorch_tanh": "tanh_gelu"}
_STOCK_LAYER_SPEC = re.compile(r"local|(default|local|transformer_engine(_full)?)_layer_spec|get_gpt_\w+")
# YAML 1.1 reads a number such as 1e-6, which has no point, as a string.
_EXPONENT_FORM = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")


@dataclass(frozen=True)
class SavedConfig:
    source: str
    fields: dict[str, Any]  # under the names of `TransformerConfig` and `GPTModel`
    has_training_flags: bool = False


def read_saved_configs(folder: Path, common_state: Mapping[str, Any]) -> list[SavedConfig]:
    """Every config that is saved with the checkpoint. Where two have a field, the first one's counts."""
    files = {folder / "run_config.yaml": "model"}
    if folder.name == "weights":
        files[folder.parent / "context" / "model.yaml"] = "config"  # NeMo 2
    configs = [
        SavedConfig(path.name, _from_yaml(path, section)) for path, section in files.items() if path.is_file()
    ]
    if (arguments := common_state.get("args")) is not None:
        configs.append(SavedConfig("args", _from_arguments(as_dict(arguments)), has_training_flags=True))
    return configs


def _from_yaml(path: Path, section: str) -> dict[str, Any]:
    try:
        saved = dict(yaml.safe_load(path.read_bytes())[section])
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        raise UsageError(f"{path} has no readable `{section}` section. Repair or remove it.") from None
    if isinstance(saved.get("transformer"), dict):
        # The model is built from the nested `TransformerConfig`, and from the outer section's other fields.
        nested = saved.pop("transformer")
        own = {field.name for field in dataclasses.fields(TransformerConfig)}
        saved = nested | saved | {name: value for name, value in nested.items() if name in own}
    saved = {
        str(name): float(value) if isinstance(value, str) and _EXPONENT_FORM.fullmatch(value) else value
        for name, value in saved.items()
    }
    if "old_context_len" in saved and saved.get("scale_factor"):
        # The Llama 3.1 configs of NeMo and early Bridge scale RoPE themselves, after the model is built.
        saved |= {"rope_scaling": True, "rope_scaling_factor": saved.pop("scale_factor")}
    if "activation_func" in saved:
        is_fused = saved.get("bias_activation_fusion") and not saved.get("use_te_activation_func")
        saved["activation_func"] = _activation(saved["activation_func"], bool(is_fused))
    return saved | _custom_layers(saved.get("transformer_layer_spec"))


def _from_arguments(arguments: Mapping[Any, Any]) -> dict[str, Any]:
    saved = {str(name): value for name, value in arguments.items() if name not in RENAMED_IN_MODEL}
    saved |= {field: arguments[flag] for flag, field in RENAMED_IN_MODEL.items() if flag in arguments}
    if "untie_embeddings_and_output_weights" in saved:
        saved["share_embeddings_and_output_weights"] = not saved["untie_embeddings_and_output_weights"]
    if saved.get("group_query_attention") is False:
        saved["num_query_groups"] = saved.get("num_attention_heads")
    flags = {"swiglu": "silu"} | {name: name for name in ("squared_relu", "quick_geglu", "openai_gelu")}
    chosen = next((function for flag, function in flags.items() if saved.get(flag)), None)
    function = chosen or saved.get("activation_func")
    if function or "swiglu" in saved:
        is_fused = saved.get("bias_gelu_fusion") and saved.get("add_bias_linear")
        saved["activation_func"] = _activation(function or "gelu", bool(is_fused))
    if "swiglu" in saved or chosen:
        saved["gated_linear_unit"] = any(map(saved.get, ("swiglu", "quick_geglu", "gated_linear_unit")))
    return saved | _custom_layers(saved.get("spec"))


def _activation(function: Any, is_fused: bool) -> str:
    name = _function_name(function)
    # Megatron's fused bias-GELU kernel computes the tanh approximation, not the exact GELU.
    is_tanh = is_fused or (isinstance(function, dict) and function.get("approximate") == "tanh")
    return "tanh_gelu" if name == "gelu" and is_tanh else _ACTIVATION_NAMES.get(name, name)


def _custom_layers(spec: Any) -> dict[str, str]:
    """A layer spec is code, which can compute anything. One of the user's own becomes an unknown field."""
    name = _function_name(spec[-1] if spec and isinstance(spec, list) else spec)
    return {"custom_layer_spec": name} if spec and not _STOCK_LAYER_SPEC.fullmatch(name) else {}


def _function_name(function: Any) -> str:
    if isinstance(function, dict):
        function = function.get("_target_")
    return str(getattr(function, "path", function)).rpartition(".")[2]
