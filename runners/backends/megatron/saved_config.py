"""Compares the config that was saved with a checkpoint with what the Hugging Face model needs."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from runners.backends.megatron.config import activation_name
from runners.backends.megatron.translate import model_settings, transformer_settings
from runners.backends.protocol import Setup
from runners.errors import UsageError

# These fields decide which tensors exist and their shapes. A checkpoint's values for them are never applied,
# because the resulting model could not be compared with the Hugging Face model.
SHAPE_FIELDS = frozenset(
    {"num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "kv_channels", "ffn_hidden_size"}
    | {"add_qkv_bias", "add_bias_linear", "qk_layernorm", "normalization", "gated_linear_unit"}
    | {"num_moe_experts", "moe_ffn_hidden_size", "moe_layer_freq", "moe_shared_expert_intermediate_size"}
    | {"share_embeddings_and_output_weights", "position_embedding_type", "multi_latent_attention"}
)
# These fields change the model's output, so a checkpoint must have Megatron's default for each one that the
# model's family does not set.
_DEFAULT_FIELDS = (
    *("rotary_percent", "rotary_interleaved", "no_rope_freq", "window_size", "window_attn_skip_freq"),
    *("layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm", "softmax_scale"),
    *("softmax_type", "qk_l2_norm", "attention_output_gate", "multi_latent_attention", "gated_linear_unit"),
    *("num_moe_experts", "moe_layer_freq", "moe_router_score_function", "moe_router_topk_scaling_factor"),
    *("moe_router_num_groups", "moe_router_enable_expert_bias", "moe_shared_expert_intermediate_size"),
)
_ARGUMENT_NAMES = {
    "norm_epsilon": "layernorm_epsilon",
    "num_experts": "num_moe_experts",
    "use_rope_scaling": "rope_scaling",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "swiglu": "gated_linear_unit",
}
_FILLED_IN_BY_MEGATRON = ("kv_channels", "ffn_hidden_size", "num_query_groups", "moe_ffn_hidden_size")
_ACTIVATION_NAMES = {"fast_gelu": "tanh_gelu", "openai_gelu": "tanh_gelu", "gelu_pytorch_tanh": "tanh_gelu"}


def read_saved_config(folder: Path, common_state: Mapping[str, Any]) -> dict[str, Any]:
    """Read the saved config, with the field names of `TransformerConfig`.

    It comes from Megatron Bridge's run_config.yaml if that exists, or else from Megatron-LM's saved
    arguments.
    """
    if (path := folder / "run_config.yaml").is_file():
        try:
            saved = dict(yaml.safe_load(path.read_bytes())["model"])
        except (yaml.YAMLError, KeyError, TypeError, ValueError):
            raise UsageError(f"{path} has no readable `model` section. Repair or remove it.") from None
        if isinstance(function := saved.get("activation_func"), dict):
            name = str(function.get("_target_")).rpartition(".")[2]
            saved["activation_func"] = _ACTIVATION_NAMES.get(name, name)
        return saved
    arguments = common_state.get("args") or {}
    return _from_arguments(arguments if isinstance(arguments, dict) else vars(arguments))


def _from_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    saved = {_ARGUMENT_NAMES.get(name, name): value for name, value in arguments.items()}
    if "untie_embeddings_and_output_weights" in saved:
        saved["share_embeddings_and_output_weights"] = not saved["untie_embeddings_and_output_weights"]
    if saved.get("group_query_attention") is False:
        saved["num_query_groups"] = saved.get("num_attention_heads")
    if "swiglu" in arguments:
        chosen = (name for name in ("squared_relu", "quick_geglu", "openai_gelu") if arguments.get(name))
        # Megatron's fused bias-GELU kernel computes the tanh approximation, not the exact GELU.
        plain = "tanh_gelu" if saved.get("bias_gelu_fusion") and saved.get("add_bias_linear") else "gelu"
        name = "silu" if arguments["swiglu"] else next(chosen, plain)
        saved["activation_func"] = _ACTIVATION_NAMES.get(name, name)
    return saved


def expected_config(setup: Setup) -> dict[str, Any]:
    defaults = {
        name: parameter.default
        for constructor in (TransformerConfig, GPTModel)
        for name, parameter in inspect.signature(constructor).parameters.items()
        if name in _DEFAULT_FIELDS
    }
    expected = {
        **defaults,
        **transformer_settings(setup.config, setup.traits),
        **model_settings(setup.config, setup.traits),
        "activation_func": activation_name(setup),
    }
    # Models are often trained on sequences shorter than their maximum, so this field may differ.
    del expected["max_sequence_length"]
    if expected["add_bias_linear"]:
        # `add_bias_linear` already gives the QKV projection a bias, whatever `add_qkv_bias` says.
        del expected["add_qkv_bias"]
    if len(setup.traits.moe_layers) == setup.traits.num_layers:
        del expected["ffn_hidden_size"]  # no layer has a dense MLP
    return expected


def differences(saved: Mapping[str, Any], expected: Mapping[str, Any], num_layers: int) -> list[str]:
    def plain(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return 1 if name == "moe_layer_freq" and list(value) == [1] * num_layers else list(value)
        return None if name == "seq_len_interpolation_factor" and value == 1 else value

    return [
        name
        for name, value in expected.items()
        if name in saved
        and not (saved[name] is None and name in _FILLED_IN_BY_MEGATRON)
        and plain(name, saved[name]) != plain(name, value)
    ]
