"""With model=own, the Hugging Face config of the GPTModel that a script builds. That model is its truth."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from runners.backends.megatron.settings.rope import LLAMA3_CONSTANTS
from runners.backends.script.megatron.settings import differing_fields, require_seen
from runners.backends.script.models.own_build import Described
from runners.errors import first_few
from runners.jobs.outputs import OWN_DESCRIPTION
from runners.jobs.specs import Description
from runners.models.describe.job import describe
from runners.models.hf.config import parse_config
from runners.recipe import CannotFollow


def describe_and_stop(folder: Path, config: Any, arguments: Mapping[str, Any]) -> NoReturn:
    """`arguments` are GPTModel's."""
    require_seen(config)
    arguments = {**arguments, **_as_in_flags()}
    fields = _nearest_config(config, arguments)
    traits = describe(parse_config(fields, None, False))
    if found := differing_fields(traits, config, arguments):
        settings = first_few([f"{name}={own}" for name, (own, _) in found.items()], 3)
        raise CannotFollow(
            f"a GPTModel with {settings}, which the nearest family, {traits.model_type}, does not have. "
            "Name the model that it is with model="
        )
    Description(config=fields, traits=traits, full_size=None).write(folder / OWN_DESCRIPTION)
    raise Described("a run that only builds its model")


def _as_in_flags() -> dict[str, Any]:
    """What Megatron-LM's flags ask of GPTModel, so that the truth does not copy a flag that gets lost."""
    flags = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    if not getattr(flags, "use_rope_scaling", False):
        return {}
    return {"rope_scaling": True, "rope_scaling_factor": getattr(flags, "rope_scaling_factor", 8.0)}


def _nearest_config(config: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    common = {
        "vocab_size": arguments["vocab_size"],
        "tie_word_embeddings": arguments["share_embeddings_and_output_weights"],
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if arguments["position_embedding_type"] == "learned_absolute":
        return common | _as_gpt2(config, arguments)
    return common | _as_llama(config, arguments) | _family(config)


def _as_gpt2(config: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_layer": config.num_layers,
        "n_embd": config.hidden_size,
        "n_head": config.num_attention_heads,
        "n_inner": config.ffn_hidden_size,
        "n_positions": arguments["max_sequence_length"],
        "layer_norm_epsilon": config.layernorm_epsilon,
        "activation_function": _activation(config),
    }


def _as_llama(config: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": float(arguments["rotary_base"])}
    if arguments["rope_scaling"]:
        rope |= {"rope_type": "llama3", "factor": float(arguments["rope_scaling_factor"]), **LLAMA3_CONSTANTS}
    elif factor := arguments["seq_len_interpolation_factor"]:
        rope |= {"rope_type": "linear", "factor": float(factor)}
    return {
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_query_groups,
        "head_dim": config.kv_channels,
        "intermediate_size": config.ffn_hidden_size,
        "rms_norm_eps": config.layernorm_epsilon,
        "hidden_act": _activation(config),
        "rope_parameters": rope,
    }


def _family(config: Any) -> dict[str, Any]:
    if not config.num_moe_experts:
        if config.qk_layernorm:
            return {"model_type": "qwen3"}
        if config.window_size:
            return {"model_type": "mistral", "sliding_window": config.window_size[0] + 1}
        if config.add_qkv_bias and not config.add_bias_linear:
            return {"model_type": "qwen2"}
        has_biases = config.add_bias_linear
        return {"model_type": "llama", "attention_bias": has_biases, "mlp_bias": has_biases}
    chosen, size = {"num_experts_per_tok": config.moe_router_topk}, config.moe_ffn_hidden_size
    if not (config.qk_layernorm or config.moe_shared_expert_intermediate_size):
        experts = {"num_local_experts": config.num_moe_experts, "intermediate_size": size}
        return {"model_type": "mixtral", **chosen, **experts}
    experts = {
        "num_experts": config.num_moe_experts,
        "moe_intermediate_size": size,
        "norm_topk_prob": not config.moe_router_pre_softmax,
    }
    if config.qk_layernorm:
        return {"model_type": "qwen3_moe", **chosen, **experts}
    shared = {"shared_expert_intermediate_size": config.moe_shared_expert_intermediate_size}
    return {"model_type": "qwen2_moe", "qkv_bias": config.add_qkv_bias, **chosen, **experts, **shared}


def _activation(config: Any) -> str:
    name = getattr(config.activation_func, "__name__", str(config.activation_func))
    if name not in ("silu", "relu", "gelu"):
        raise CannotFollow(f"a GPTModel with the activation {name}; name the model that it is with model=")
    # Megatron's fused kernel computes the tanh approximation.
    return "gelu_pytorch_tanh" if name == "gelu" and config.bias_activation_fusion else name
