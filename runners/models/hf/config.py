"""Hugging Face configs and empty models, made the same way on every side."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassFieldValidationError
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from runners.cell import Model
from runners.errors import UsageError, unknown
from runners.models.vision import family_of

# The plainest kernels, which every family has.
EAGER_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}


def parse_config(fields: dict[str, Any], folder: Path | None, trust_remote_code: bool) -> PreTrainedConfig:
    model_type = str(fields.get("model_type"))
    if "auto_map" in fields and trust_remote_code:
        config_class = type(AutoConfig.from_pretrained(folder, trust_remote_code=True))
    elif model_type in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[model_type]
    elif "auto_map" in fields:
        raise UsageError("It needs its own code to run. If you trust that code, add trust_remote_code=true.")
    else:
        raise unknown("model_type", model_type, CONFIG_MAPPING.keys())
    return config_of_class(config_class, fields, str(folder or ""))


def config_of_class(kind: type[PreTrainedConfig], fields: dict[str, Any], folder: str) -> PreTrainedConfig:
    # config.json spells an infinity {"__float__": "Infinity"}. Only transformers' file reader undoes that.
    config = kind.from_dict(kind._decode_special_floats(copy.deepcopy(fields)))
    config.name_or_path = folder
    return config


def plain_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """All of a config's fields, as config.json would hold them."""
    return json.loads(config.to_json_string(use_diff=False))


def load_config(model: Model) -> PreTrainedConfig:
    return without_noise(parse_config(model.config, model.folder, model.trust_remote_code))


def without_noise(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of the config without dropout, or anything else that would make two correct runs differ."""
    config = copy.deepcopy(config)
    if family_of(config):
        config.text_config = without_noise(config.text_config)
        config.vision_config = without_noise(config.vision_config)
    for field, value in config.to_dict().items():
        if is_noise(field) and isinstance(value, float):
            setattr(config, field, 0.0)
    # transformers passes the pad token to `nn.Embedding` as `padding_idx`, which zeroes that row's gradient
    # even where the token is real text. Megatron does not.
    with suppress(StrictDataclassFieldValidationError):  # a few families insist on one
        config.pad_token_id = None
    if hasattr(config, "rescale_every"):
        config.rescale_every = 0  # outside training, RWKV would halve some of its weights in place
    config.use_cache = False
    return config


def asks_for_noise(model: Model) -> bool:
    """Whether the model's own config has dropout or jitter, which `without_noise` turns off."""
    if model.is_own:
        return False
    fields = parse_config(model.config, model.folder, model.trust_remote_code).to_dict()
    return any(is_noise(field) and isinstance(value, float) and value for field, value in fields.items())


def is_noise(field: str) -> bool:
    return any(word in field for word in ("dropout", "pdrop", "layerdrop", "jitter"))


def turn_off_noise(model: nn.Module) -> bool:
    """Turns off what would make a built model differ from the truth by chance. Returns whether any was on."""
    was_on = False
    configs = [model.config] if hasattr(getattr(model, "config", None), "__dict__") else []
    for owner in (*configs, *model.modules()):
        is_dropout = "Dropout" in type(owner).__name__
        for name, value in list(vars(owner).items()):
            is_rate = is_noise(name) or name == "neftune_noise_alpha" or (name == "p" and is_dropout)
            if is_rate and isinstance(value, float) and value:
                setattr(owner, name, 0.0)
                was_on = True
        if isinstance(owner, nn.Embedding):
            owner.padding_idx = None  # as in the truth, the pad token's row gets its gradient
    return was_on


def auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if family_of(config) else AutoModelForCausalLM


def build_empty(config: PreTrainedConfig, trust_remote_code: bool = False, **options: Any) -> PreTrainedModel:
    """The model with its parameters on the meta device. Buffers are real: no checkpoint has RoPE's."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        if not parameter.is_meta:
            parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        # This flag makes `transformers.initialization` skip the parameter, which is slow even on meta.
        parameter._is_hf_initialized = True
        return parameter

    options.setdefault("dtype", torch.float32)
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return auto_class(config).from_config(
            copy.deepcopy(config), trust_remote_code=trust_remote_code, **options
        )
