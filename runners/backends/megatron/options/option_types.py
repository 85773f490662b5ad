"""Holds each Megatron option to its field's annotation, which Megatron's dataclasses do not enforce."""

import enum
import functools
import inspect
import typing
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Literal

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import MLATransformerConfig

from runners.backends.options.refusals import wrong_type

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.uint8}
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
# Megatron takes more for these than it declares. `sort_options` turns the activation's name into a function.
_WIDER = {"rotary_base": float, "activation_func": str}


@functools.cache
def _annotations() -> dict[str, Any]:
    constructors = OptimizerConfig, DistributedDataParallelConfig, MLATransformerConfig, GPTModel
    return {
        name: parameter.annotation
        for constructor in constructors
        for name, parameter in inspect.signature(constructor).parameters.items()
    } | _WIDER


def typed(name: str, value: Any) -> Any:
    """The value as Megatron needs it. YAML can give a dtype or a member of an enum only by its name."""
    annotation = _annotations().get(name, Any)
    try:
        return value if value is None else _convert(value, annotation)
    except LookupError:
        raise wrong_type(name, value, _in_words(annotation)) from None


def _convert(value: Any, annotation: Any) -> Any:
    """Raises `LookupError` if the value does not fit."""
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        for member in arguments:
            try:
                return _convert(value, member)
            except LookupError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin in (list, tuple):
        if isinstance(value, list | tuple):
            return [_convert(item, arguments[0]) for item in value] if arguments else value
    elif origin is bool:
        if value in (True, False):
            return bool(value)
    elif origin in (int, float):
        if type(value) in (int, float) and (origin is float or value % 1 == 0):
            return int(value) if origin is int else value
    elif origin is torch.dtype:
        return _DTYPES.get(str(value)) or _torch_dtype(str(value))
    elif isinstance(origin, enum.EnumMeta):
        return value if isinstance(value, origin) else origin[str(value)]
    elif origin is Any or not isinstance(origin, type) or isinstance(value, origin):
        return value
    raise LookupError


def _torch_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name.removeprefix("torch."), None), torch.dtype):
        raise LookupError
    return dtype


def _in_words(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        return " or ".join(_in_words(member) for member in arguments if member is not NoneType)
    if origin in (list, tuple):
        return f"a list, each {_in_words(arguments[0])}" if arguments else "a list"
    if origin is Literal or origin is torch.dtype or isinstance(origin, enum.EnumMeta):
        return f"one of {', '.join(map(str, arguments or getattr(origin, '__members__', _DTYPES)))}"
    kind = "function" if origin is Callable else "object"
    return _WORDS.get(origin, f"a Python {kind}, which only a patch can set")
