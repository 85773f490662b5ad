"""The job that turns a config into plain traits."""

import dataclasses

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from runners.errors import UsageError
from runners.jobs import DescribeJob, Description
from runners.models.config import build_empty, is_noise, parse_config
from runners.models.miniature_config import shrink_config
from runners.models.roles import list_parameters
from runners.traits import Anatomy, ConfigFields, Traits


def run(job: DescribeJob) -> None:
    fields, full_size = job.config, None
    config = parse_config(fields, job.checkpoint, job.trust_remote_code)
    if getattr(config, "quantization_config", None) and not job.shrink:
        raise UsageError("Its weights are quantized. Use the original checkpoint, or miniature=true.")
    traits = describe(config, job.trust_remote_code)
    if job.shrink:
        fields, full_size = shrink_config(config, traits, job.trust_remote_code), traits
        traits = describe(parse_config(fields, job.checkpoint, job.trust_remote_code), job.trust_remote_code)
    Description(config=fields, traits=traits, full_size=full_size).write(job.folder / "description.json")


def describe(config: PreTrainedConfig, trust_remote_code: bool = False) -> Traits:
    is_causal_lm = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    if not is_causal_lm or config.is_encoder_decoder or config.get_text_config() is not config:
        raise UsageError(
            f"{config.model_type} is not a decoder-only text model, and only those can be tested."
        )
    model = build_empty(config, trust_remote_code, dtype=torch.bfloat16)
    anatomy = _find_anatomy(model)
    blocks = model.get_submodule(anatomy.blocks)
    moe_layers = tuple(i for i, block in enumerate(blocks) if anatomy.router in dict(block.named_modules()))
    num_heads = config.num_attention_heads
    parameters = list_parameters(model, anatomy)
    return Traits(
        model_type=config.model_type,
        num_layers=len(blocks),
        hidden_size=config.hidden_size,
        num_heads=num_heads,
        num_kv_heads=getattr(config, "num_key_value_heads", None) or num_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // num_heads,
        mlp_sizes=_mlp_sizes(config),
        vocab_size=config.vocab_size,
        max_positions=getattr(config, "max_position_embeddings", None) or 1 << 20,
        num_parameters=parameters.num_elements,
        tied=model.get_output_embeddings().weight is model.get_input_embeddings().weight,
        windows=_windows(config),
        num_experts=len(blocks[moe_layers[0]].get_submodule(anatomy.router).weight) if moe_layers else 0,
        experts_per_token=config.num_experts_per_tok if moe_layers else 0,
        moe_layers=moe_layers,
        anatomy=anatomy,
        tp_styles=tuple(sorted(set((config.base_model_tp_plan or {}).values()))),
        has_ep_plan=bool(getattr(config, "base_model_ep_plan", None)),
        has_sdpa=model.config._attn_implementation == "sdpa",  # transformers picks sdpa if the model has it
        parameters=parameters,
        config=_config_fields(config),
    )


def _config_fields(config: PreTrainedConfig) -> ConfigFields:
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    changed = [
        field.name
        for field in dataclasses.fields(config)
        if field.name not in common
        and not is_noise(field.name)
        and getattr(config, field.name, field.default) != field.default
    ]
    return ConfigFields(values=config.to_dict(), changed=tuple(changed), aliases=config.attribute_map)


def _find_anatomy(model: PreTrainedModel) -> Anatomy:
    names = {module: name for name, module in model.named_modules()}
    children = list(model.base_model.children())
    blocks = [child for child in children if isinstance(child, nn.ModuleList)]
    norms = [child for child in children if "Norm" in type(child).__name__]
    if len(blocks) != 1 or not norms:
        raise _unreadable(model, "one list of blocks and a final norm")
    # The attention and the MLP must have the same name in every block.
    common = set.intersection(*({name for name, _ in block.named_children()} for block in blocks[0]))
    attention = sorted(common & {"self_attn", "attn", "attention", "self_attention"})
    mlp = sorted(common & {"mlp", "feed_forward", "block_sparse_moe", "ffn"})
    if len(attention) != 1 or len(mlp) != 1:
        raise _unreadable(model, "one attention module and one MLP in each block")
    modules = [(name, module) for block in blocks[0] for name, module in block.named_modules()]
    routers = {name for name, module in modules if type(module).__name__.endswith("Router")}
    if len(routers) > 1 or (not routers and any("experts" in name for name, _ in modules)):
        raise _unreadable(model, "the router of its experts")
    return Anatomy(
        embedding=names[model.get_input_embeddings()],
        blocks=names[blocks[0]],
        attention=attention[0],
        mlp=mlp[0],
        router=routers.pop() if routers else None,
        final_norm=names[norms[-1]],
        head=names[model.get_output_embeddings()],
    )


def _unreadable(model: PreTrainedModel, what: str) -> UsageError:
    return UsageError(f"Could not find {what} in {type(model).__name__}, so its layers cannot be compared.")


def _mlp_sizes(config: PreTrainedConfig) -> tuple[int, ...]:
    """The dense MLP's width, then the experts' where that differs."""
    dense = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None)
    expert = getattr(config, "moe_intermediate_size", None)
    return (dense or 4 * config.hidden_size, *([expert] if expert else []))


def _windows(config: PreTrainedConfig) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    # `PreTrainedConfig` keeps any key of config.json as an attribute, even one that the model ignores. The
    # window counts only if the config's class declares it.
    if not hasattr(type(config), "sliding_window"):
        window = None
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in layer_types)
