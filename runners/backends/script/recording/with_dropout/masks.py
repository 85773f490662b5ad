"""Sees whether a script recomputes activations, and whether it then draws the masks of the first pass."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.module_tracker import ModuleTracker

from runners.backends.script.hosting.host import Host
from runners.backends.script.recording.recorder import Recorder
from runners.backends.script.recording.with_dropout.checksums import checksum, dropouts_generator
from runners.backends.script.wrapping import around
from runners.models.hf.wrapped_names import unwrapped
from runners.observe.pieces import Kind
from runners.trace.mask_record import MaskRecord, mask_file

_TRACKER = ModuleTracker()  # only for its `is_bw`


def on_recomputation(callback: Callable[[], None]) -> None:
    """Every kind of activation checkpointing turns gradients on again within a backward pass."""

    @around("__enter__", torch.enable_grad)
    def see_gradients_enabled(original: Callable[..., None], context: Any) -> None:
        if not torch.compiler.is_compiling() and _TRACKER.is_bw:
            callback()
        original(context)

    @around("__init__", torch.set_grad_enabled)
    def see_gradients_set(original: Callable[..., None], context: Any, mode: bool) -> None:
        if mode and not torch.compiler.is_compiling() and _TRACKER.is_bw:
            callback()
        original(context, mode)


class MaskRecorder(Recorder):
    """A mask follows from the generator's state, so states are compared, which no kernel rounds."""

    def __init__(self, host: Host, on_step: Callable[[], None]) -> None:
        super().__init__(host, self._save_first)
        self._then = on_step
        self._draws: _Draws | None = None
        # By the operator and its shapes, and then by the state that it drew from: the modules that called it.
        self._first_pass: dict[object, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._num_redraws = Counter[tuple[object, int]]()  # by the operator and the state
        self._others: list[str] = []
        self._names: dict[int, str] = {}

    def _before_pass(self, num_positions: int) -> Collection[Kind]:
        if not self._draws:
            # It stays on, since the script is stopped after this step.
            self._draws = _Draws(dropouts_generator(self._job.device), self._see_draw)
            self._draws.__enter__()
        return super()._before_pass(num_positions)

    def _see_draw(self, call: object, state: int) -> None:
        module = self._calling_module()
        if not _TRACKER.is_bw:
            self._first_pass[call][state].add(module)
        elif call in self._first_pass:  # any other is no recomputation, but noise such as random rounding
            self._num_redraws[call, state] += 1
            first = self._first_pass[call][state]
            if not first or (module and module not in first):
                self._others.append(module)

    def _calling_module(self) -> str:
        """Empty where a plain function is recomputed."""
        if not self._names and self.watch.passes:
            modules = self.watch.passes[0].model.named_modules()
            self._names = {id(module): unwrapped(name) for name, module in modules}
        frame = inspect.currentframe()
        while frame:
            if frame.f_code.co_name == "forward" and id(frame.f_locals.get("self")) in self._names:
                return self._names[id(frame.f_locals["self"])]
            frame = frame.f_back
        return ""

    def _with_another_passes_masks(self) -> Iterator[str]:
        """The modules that redrew the masks of one pass twice, and those of another never."""
        counts = defaultdict(list)
        for call, states in self._first_pass.items():
            for state, modules in states.items():
                for module in modules:
                    counts[call, module].append(self._num_redraws[call, state])
        yield from (
            module for (_, module), redraws in counts.items() if max(redraws) > 1 and not min(redraws)
        )

    def _save_first(self) -> None:
        others = [*self._others, *self._with_another_passes_masks()]
        record = MaskRecord(num_redrawn=self._num_redraws.total(), others=others)
        record.write(mask_file(self._job.folder, self.trace.rank))
        self._then()


class _Draws(TorchDispatchMode):
    """Reports each operator that advances a generator. This also sees the dropout inside a fused kernel."""

    supports_higher_order_operators = True

    def __init__(self, generator: torch.Generator, on_draw: Callable[[object, int], None]) -> None:
        super().__init__()
        self._generator, self._on_draw = generator, on_draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        # Another library's kernel need not say that it draws.
        if func.namespace == "aten" and torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **options)
        generator = options.get("generator") or self._generator
        before = generator.get_state()
        result = func(*args, **options)
        if not generator.get_state().equal(before):
            shapes = tuple(argument.shape for argument in args if isinstance(argument, Tensor))
            self._on_draw((func, shapes), checksum(before))
        return result
