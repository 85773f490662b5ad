"""Hugging Face configs and empty models, made the same way on every side."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from runners.cell import Model
from runners.errors import UsageError, unknown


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
    config = config_class.from_dict(copy.deepcopy(fields))
    config.name_or_path = str(folder or "")
    return config


def load_config(model: Model) -> PreTrainedConfig:
    """The model's config, without what would make two correct runs differ."""
    config = parse_config(model.config, model.folder, model.trust_remote_code)
    for field, value in config.to_dict().items():
        if is_noise(field) and isinstance(value, float):
            setattr(config, field, 0.0)
    # transformers passes the pad token to `nn.Embedding` as `padding_idx`, which zeroes that row's gradient
    # even where the token is real text. Megatron does not.
    config.pad_token_id = None
    config.use_cache = False
    return config


def is_noise(field: str) -> bool:
    return any(word in field for word in ("dropout", "pdrop", "layerdrop", "jitter"))


def build_empty(config: PreTrainedConfig, trust_remote_code: bool = False, **options: Any) -> PreTrainedModel:
    """Parameters are on the meta device. Buffers are real, since no checkpoint has RoPE's frequencies."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        if not parameter.is_meta:
            parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        # This flag makes `transformers.initialization` skip the parameter, which is slow even on meta.
        parameter._is_hf_initialized = True
        return parameter

    options.setdefault("dtype", torch.float32)
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config), trust_remote_code=trust_remote_code, **options
        )
