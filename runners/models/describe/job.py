"""The job that turns a config into plain traits."""

import dataclasses
import math
import re
import traceback
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from runners.errors import Untestable, UsageError, summarize
from runners.jobs.specs import DescribeJob, Description
from runners.models.describe.anatomy import find_anatomy, find_vision, has_experts
from runners.models.describe.roles import list_parameters
from runners.models.describe.text_tower import text_tower, whole_config
from runners.models.describe.trial import observe_behaviour
from runners.models.hf.config import build_empty, is_noise, parse_config, plain_fields
from runners.models.miniature import config_names as names
from runners.models.miniature.config import require_faithful, shrunk_configs
from runners.models.miniature.layers import keep_layers
from runners.models.quantized.formats import quantization_of, unread_format
from runners.models.vision import family_of
from runners.traits import Behaviour, ConfigFields, Traits

# A model up to this size is tried as it is. A larger one is tried through its miniature.
_TRIED_AS_IT_IS = 20_000_000


def run(job: DescribeJob) -> None:
    config = parse_config(job.config, job.checkpoint, job.trust_remote_code)
    tower = text_tower(config)
    try:
        description = _describe_with_trial(job, tower or job.config)
        if job.depth and job.depth < description.traits.num_layers:
            description = _cut_to_depth(job, description, job.depth)
    except Untestable as reason:
        description = Description.of_untestable(job.config, str(reason))
    if tower and family_of(config) and not description.obstacle:
        description = description.but(with_vision=_with_vision(job, config, description))
    description.but(tower_of=config.model_type if tower else None).write(job.folder / "description.json")


def _with_vision(job: DescribeJob, config: PreTrainedConfig, text: Description) -> Description:
    """The whole model around `text`, which may be shrunk or cut."""
    # No pipeline is cut through the tower, whose parameters are idle in a pass with no picture.
    behaviour = text.traits.behaviour.but(is_chain=False, has_idle_parameters=True)
    fields = whole_config(config, text.config, job.shrink, job.keeps_vocabulary)
    try:
        traits = describe(_parse(job, fields)).but(behaviour=behaviour)
        full_size = describe(config).but(behaviour=behaviour) if job.shrink else None
    except Exception as error:  # each family validates its config in its own way
        return Description.of_untestable(job.config, summarize(error)[:300])
    return text.but(config=fields, traits=traits, full_size=full_size)


def _describe_with_trial(job: DescribeJob, fields: dict[str, Any]) -> Description:
    config = _parse(job, fields)
    # Planning has taken out a quantization that matrix reads.
    if (quantization := quantization_of(fields)) and not job.shrink:
        raise UsageError(
            f"Its weights are quantized with {unread_format(quantization)}, and matrix reads only block-fp8 "
            "and mxfp4. Use the original checkpoint, or miniature=true."
        )
    full = describe(config, job.trust_remote_code)
    if job.shrink:
        fields, small = _first_working_miniature(job, config, full)
        return Description(config=fields, traits=small, full_size=full.but(behaviour=small.behaviour))
    if full.num_parameters <= _TRIED_AS_IT_IS:
        return Description(config=fields, traits=_with_behaviour(job, config, full), full_size=None)
    try:
        behaviour = _first_working_miniature(job, config, full)[1].behaviour
    except Untestable:
        # The model itself may still run. A plain mean is the loss that any code can give.
        behaviour = Behaviour(loss_call="mean" if job.trust_remote_code else "sum")
    return Description(config=fields, traits=full.but(behaviour=behaviour), full_size=None)


def _cut_to_depth(job: DescribeJob, whole: Description, depth: int) -> Description:
    fields = plain_fields(_parse(job, whole.config))
    changes = keep_layers(fields, whole.traits, depth)
    fields = whole.config | {name: value for name, value in changes.items() if value != fields.get(name)}
    try:
        traits = describe(_parse(job, fields), job.trust_remote_code)
    except (UsageError, ValueError) as error:
        raise Untestable(f"it cannot be cut to depth={depth}: {summarize(error)}") from error
    shapes = whole.traits.parameters.shapes
    if traits.num_layers != depth or not traits.parameters.shapes.items() <= shapes.items():
        raise Untestable(f"with depth={depth}, its config describes other blocks than its first ones")
    traits = traits.but(behaviour=whole.traits.behaviour)
    return whole.but(config=fields, traits=traits, whole_depth=whole.traits.num_layers)


def _parse(job: DescribeJob, fields: dict[str, Any]) -> PreTrainedConfig:
    return parse_config(fields, job.checkpoint, job.trust_remote_code)


def _first_working_miniature(job: DescribeJob, config: PreTrainedConfig, full: Traits) -> tuple[dict, Traits]:
    reasons = []
    for fields in shrunk_configs(config, full, job.trust_remote_code, job.keeps_vocabulary):
        try:
            small = describe(_parse(job, fields), job.trust_remote_code)
            require_faithful(small, full)
            return fields, _with_behaviour(job, _parse(job, fields), small)
        except Exception as error:  # each family validates its config in its own way
            reasons.append(summarize(error)[:300])
            traceback.print_exc()
    raise Untestable(f"no miniature could be made: {reasons[0]}")


def _with_behaviour(job: DescribeJob, config: PreTrainedConfig, traits: Traits) -> Traits:
    try:
        return traits.but(behaviour=observe_behaviour(config, traits, job.trust_remote_code))
    except Untestable:
        raise
    except Exception as error:
        raise _refused("run", config, error) from error


def describe(config: PreTrainedConfig, trust_remote_code: bool = False) -> Traits:
    """Reads the traits off an empty model, without running it or allocating its weights."""
    is_causal_lm = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    if not (is_causal_lm or family_of(config)) or config.is_encoder_decoder:
        raise UsageError(
            f"{config.model_type} is not a decoder-only text model, and only those can be tested."
        )
    if config.get_text_config() is not config and not family_of(config):
        raise Untestable(f"the text tower of {config.model_type} is no causal LM of its own")
    try:
        # A model's own code may compute with its tensors while it is built.
        with nullcontext() if trust_remote_code else torch.device("meta"):
            model = build_empty(config, trust_remote_code, dtype=torch.bfloat16)
    except Exception as error:
        raise _refused("build", config, error) from error
    anatomy, vision = find_anatomy(model), find_vision(model)
    blocks = model.get_submodule(anatomy.blocks)
    model_type, config = config.model_type, config.get_text_config()
    fields = _config_fields(config)
    values = fields.values
    moe_layers = tuple(i for i, block in enumerate(blocks) if has_experts(block))
    if moe_layers and (empty := names.empty_among(values, names.EXPERTS_PER_TOKEN)):
        raise Untestable(f"its config leaves {empty[0]} empty")
    embedding = model.get_input_embeddings().weight
    hidden_size = fields.get("hidden_size") or embedding.shape[1]
    num_heads = fields.get("num_attention_heads") or 1
    dense_size = fields.get("intermediate_size") or fields.get("n_inner") or 4 * hidden_size
    expert_size = fields.get("moe_intermediate_size")
    parameters = list_parameters(model, anatomy)
    stack = model.get_submodule(anatomy.stack) if vision else model
    num_frequencies = [len(buffer) for name, buffer in stack.named_buffers() if "inv_freq" in name]
    return Traits(
        model_type=model_type,
        num_layers=len(blocks),
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=fields.get("num_key_value_heads") or num_heads,
        head_size=fields.get("head_dim") or hidden_size // num_heads,
        mlp_sizes=(dense_size, expert_size) if expert_size else (dense_size,),
        vocab_size=fields.get("vocab_size") or len(embedding),
        max_positions=max(fields.get("max_position_embeddings") or 0, 0) or 1 << 20,
        num_parameters=sum(map(math.prod, parameters.shapes.values())),
        tied=model.get_output_embeddings().weight is embedding,
        windows=_windows(config, values, len(blocks)),
        num_experts=names.first_among(values, names.EXPERTS) if moe_layers else 0,
        experts_per_token=names.first_among(values, names.EXPERTS_PER_TOKEN) if moe_layers else 0,
        groups_per_token=(values.get("topk_group") or 0) if moe_layers else 0,
        moe_layers=moe_layers,
        recurrent_layers=tuple(i for i, block in enumerate(blocks) if _is_recurrent(block)),
        rotary_size=2 * max(num_frequencies, default=0),
        anatomy=anatomy,
        tp_styles=_tp_styles(config),
        has_ep_plan=bool(getattr(config, "base_model_ep_plan", None)),
        has_sdpa=model.config._attn_implementation == "sdpa",  # transformers picks sdpa if the model has it
        parameters=parameters,
        config=fields,
        vision=vision,
    )


def _refused(verb: str, config: PreTrainedConfig, error: Exception) -> Untestable:
    cause = ""
    if "None" in str(error) or isinstance(error, TypeError):
        empty = names.empty_among(plain_fields(config), names.OFTEN_NEEDED)
        cause = f" from a config that leaves {', '.join(empty)} empty" if empty else ""
    return Untestable(f"transformers cannot {verb} it{cause}: {summarize(error)[:200]}")


def _config_fields(config: PreTrainedConfig) -> ConfigFields:
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    values = plain_fields(config)
    changed = [
        field.name
        for field in dataclasses.fields(config)
        if field.name not in common
        and not is_noise(field.name)
        and vars(config).get(field.name, field.default) != field.default
    ]
    return ConfigFields(values=values, changed=tuple(changed), aliases=config.attribute_map)


def _tp_styles(config: PreTrainedConfig) -> tuple[str, ...]:
    """The styles in transformers' plan for tensor parallelism. Empty if it splits no block, as in gpt-oss."""
    plan = config.base_model_tp_plan or {}
    return tuple(sorted(set(plan.values()))) if any("*" in name for name in plan) else ()


def _is_recurrent(block: nn.Module) -> bool:
    """Whether tokens reach later ones through a state or a convolution, which no attention mask stops."""
    return any(
        isinstance(module, nn.Conv1d) or re.search("Lightning|Rwkv|LSTM|Mamba|Delta", type(module).__name__)
        for module in block.modules()
    )


def _windows(config: PreTrainedConfig, values: dict[str, Any], num_layers: int) -> tuple[int | None, ...]:
    # `PreTrainedConfig` keeps any key of config.json as an attribute, even one that the model ignores. The
    # window counts only if the config's class declares it.
    window = values.get("sliding_window") if hasattr(type(config), "sliding_window") else None
    layer_types = values.get("layer_types") or ["sliding_attention"] * num_layers
    return tuple(window if kind == "sliding_attention" else None for kind in layer_types)
