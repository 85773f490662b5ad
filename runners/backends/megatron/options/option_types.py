"""Checks each Megatron option against its annotation, which Megatron's dataclasses do not enforce."""

import enum
import functools
import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Optional

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import MLATransformerConfig
from pydantic import TypeAdapter, ValidationError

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
    """The value as Megatron needs it, if it fits the option's annotation."""
    annotation = _annotations().get(name, Any)
    or_null: Any = Optional[annotation]  # noqa: UP045 (not every annotation takes `|`)
    adapter = TypeAdapter[Any](or_null, config={"arbitrary_types_allowed": True})
    for reading in _readings(value, annotation):
        with suppress(ValidationError):
            adapter.validate_python(reading, strict=True)  # lax validation takes the text "no" for false
            return value if isinstance(reading, tuple) else reading
    raise wrong_type(name, value, _in_words(annotation))


def _readings(value: Any, annotation: Any) -> list[Any]:
    """What a value from YAML may stand for, in order. It gives a dtype or an enum's member by name."""
    if isinstance(value, str):
        dtype = _DTYPES.get(value) or getattr(torch, value.removeprefix("torch."), None)
        enums = [
            kind for kind in (annotation, *typing.get_args(annotation)) if isinstance(kind, enum.EnumMeta)
        ]
        members: list[Any] = [kind[value] for kind in enums if value in kind.__members__]
        return [value, *members, dtype] if isinstance(dtype, torch.dtype) else [value, *members]
    if type(value) in (int, float) and value % 1 == 0:
        return [value, int(value), bool(value)] if value in (0, 1) else [value, int(value)]
    return [value, tuple(value)] if isinstance(value, list) else [value]


def _in_words(annotation: Any) -> str:
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        return " or ".join(_in_words(member) for member in arguments if member is not NoneType)
    if origin in (list, tuple):
        length = f" of {len(arguments)}" if origin is tuple and ... not in arguments else ""
        return f"a list{length}, each {_in_words(arguments[0])}" if arguments else "a list"
    if origin is Literal or origin is torch.dtype or isinstance(origin, enum.EnumMeta):
        return f"one of {', '.join(map(str, arguments or getattr(origin, '__members__', _DTYPES)))}"
    kind = "function" if origin is Callable else "object"
    return _WORDS.get(origin, f"a Python {kind}, which only a patch can set")
