"""Megatron's rotary embeddings, where GPTModel's one embedding for all layers is not enough."""

from collections.abc import Mapping
from typing import Any

from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.models.common.embeddings.yarn_rotary_pos_embedding import YarnRotaryEmbedding
from megatron.core.transformer import TransformerConfig
from torch import nn

from runners.backends.megatron import internals
from runners.backends.megatron.settings import rope
from runners.traits import Traits

_PLAIN_ARGUMENTS = ("rotary_base", "rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor")


def build_rotary(config: TransformerConfig, arguments: Mapping[str, Any]) -> RotaryEmbedding:
    """A rotary embedding as GPTModel would build it from these arguments."""
    share = arguments["rotary_percent"]
    on_cpu = config.use_cpu_initialization
    if arguments["position_embedding_type"] == "rope":
        plain = {name: arguments[name] for name in _PLAIN_ARGUMENTS if name in arguments}
        return RotaryEmbedding(
            config.kv_channels, share, config.rotary_interleaved, use_cpu_initialization=on_cpu, **plain
        )
    yarn = {
        name.removeprefix("yarn_"): value for name, value in vars(config).items() if name.startswith("yarn_")
    }
    # `YarnRotaryEmbedding` ignores its `rotary_percent`, so it is given only the channels that turn.
    return YarnRotaryEmbedding(
        int(config.kv_channels * share),
        rotary_interleaved=config.rotary_interleaved,
        rotary_base=arguments["rotary_base"],
        scaling_factor=yarn.pop("rotary_scaling_factor"),
        use_cpu_initialization=on_cpu,
        **yarn,
    )


def fit_rotary(model: nn.Module, arguments: Mapping[str, Any], traits: Traits) -> None:
    if arguments["position_embedding_type"] == "yarn" and arguments["rotary_percent"] < 1:
        model.rotary_pos_emb = build_rotary(model.config, arguments)
    by_layer = rope.rope_by_layer(traits)
    for layer in model.decoder.layers:
        own = by_layer[layer.layer_number - 1]
        if own != rope.main_rope(traits):
            _give_own_rotary(layer.self_attention, rope.gpt_model_arguments(own, traits))


def _give_own_rotary(attention: nn.Module, arguments: Mapping[str, Any]) -> None:
    internals.drop_yarn_scale(attention)
    rotary = build_rotary(attention.config, arguments)

    def replace_angles(_attention: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return args, {**kwargs, "rotary_pos_emb": rotary(len(kwargs["rotary_pos_emb"]))}

    attention.register_forward_pre_hook(replace_angles, with_kwargs=True)
