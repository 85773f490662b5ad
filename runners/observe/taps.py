"""Hooks that send the outputs of a model's modules to the sink."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runners.observe.pieces import Kind
from runners.observe.sink import Sink

Emit = Callable[[Sink, Any, Tensor], None]


class Taps:
    """Forward hooks that record only inside `watching`.

    This keeps a forward pass that is recomputed during the backward pass from being recorded twice. Of a
    module that a model loops over, the first call is recorded.
    """

    def __init__(self) -> None:
        self._current: tuple[Sink, Tensor] | None = None
        self._fired: set[Emit] = set()

    @contextmanager
    def watching(self, sink: Sink, tokens: Tensor) -> Iterator[None]:
        self._current, self._fired = (sink, tokens), set()
        try:
            yield
        finally:
            self._current = None

    def on_output(self, module: nn.Module, kind: Kind, emit: Emit) -> None:
        module.register_forward_hook(lambda _module, _args, output: self._fire(kind, emit, output))

    def on_input(self, module: nn.Module, kind: Kind, emit: Emit) -> None:
        def hook(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._fire(kind, emit, args[0] if args else kwargs["hidden_states"])

        module.register_forward_pre_hook(hook, with_kwargs=True)

    def _fire(self, kind: Kind, emit: Emit, value: Any) -> None:
        if self._current and self._current[0].wants(kind) and emit not in self._fired:
            self._fired.add(emit)
            with torch.no_grad():
                emit(self._current[0], value, self._current[1])


def match_taps(patterns: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Maps each of `names` that matches a pattern of a backend file's `taps` to its Hugging Face name.

    A `*` matches one part of a dotted name. The matched parts fill the `*`s of the HF name in order.
    """
    matched = {}
    for name in names:
        for theirs, hf_name in patterns.items():
            if match := re.fullmatch(re.escape(theirs).replace(r"\*", "([^.]+)"), name):
                matched[name] = hf_name.replace("*", "{}").format(*match.groups())
    return matched
