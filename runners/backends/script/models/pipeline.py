"""Watches the stages of torch's pipelining. Only the first sees the tokens, so it hands them on."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining.stage import _PipelineStageBase

from runners.backends.script.models.roots import without_wrappers
from runners.backends.script.passes.exchange import Exchange
from runners.backends.script.passes.rows import Inputs
from runners.backends.script.wrapping import RaisedInHook, around, ours
from runners.recipe import CannotFollow


class Stages(nn.ModuleList):
    """The parts of the model that this rank holds. Each has its modules under their names in the whole."""


class StageListener(Protocol):
    def read_inputs(self, part: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Inputs: ...

    def begin(self, model: nn.Module, inputs: Inputs, microbatch: int | None, has_head: bool) -> None: ...

    def end(self, output: Any) -> None: ...


def watch_stages(listener: StageListener, exchange: Exchange, on_stage: Callable[[], None]) -> None:
    """torch has no public hook for a stage's passes."""
    stages = Stages()

    @around("__init__", _PipelineStageBase)
    def see_stage(original: Callable[..., None], stage: Any, *rest: Any, **more: Any) -> None:
        original(stage, *rest, **more)
        stages.append(without_wrappers(stage.submod))
        on_stage()

    @ours
    def begin(stage: Any, microbatch: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        first = dist.get_process_group_ranks(stage.group or dist.group.WORLD)[
            stage.stage_index_to_group_rank[0]
        ]
        if stage.is_first:
            inputs = listener.read_inputs(without_wrappers(stage.submod), arguments, options)
            fields = {name: value for name, value in vars(inputs).items() if isinstance(value, Tensor | bool)}
            exchange.post(f"stage{first}", {name: torch.as_tensor(value) for name, value in fields.items()})
        else:
            posted: dict[str, Any] = exchange.fetch(f"stage{first}", stage.stage_index)
            inputs = Inputs(has_positions=bool(posted.pop("has_positions")), **posted)
        listener.begin(stages, inputs, microbatch, stage.is_last)

    @around("forward_one_chunk", _PipelineStageBase)
    def watch_forward(
        original: Any, stage: Any, microbatch: int, args: Any, kwargs: Any = None, *rest: Any, **more: Any
    ) -> Any:
        begin(stage, microbatch, args, kwargs or {})
        output = original(stage, microbatch, args, kwargs, *rest, **more)
        ours(listener.end)(output)
        return output

    @around("backward_one_chunk", _PipelineStageBase)
    def refuse_split_backward(original: Any, *arguments: Any, **options: Any) -> Any:
        if not options.get("full_backward", True):
            raise RaisedInHook(CannotFollow("a zero-bubble schedule, which splits each backward pass in two"))
        return original(*arguments, **options)
