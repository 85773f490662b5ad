"""With model=own, the run on one rank that only copies the model and describes it."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from runners.backends.script.hosting.as_on_gpus import is_redirected, treat_cpus_as_gpus
from runners.backends.script.hosting.host import Host
from runners.backends.script.models.own_size import refuse_large_models
from runners.backends.script.models.roots import find_root
from runners.backends.script.passes.rows import argument_names
from runners.backends.script.passes.watch import PassWatch, as_hook
from runners.declared.runs import SURVEY
from runners.errors import summarize
from runners.jobs.outputs import OWN_MODEL, OWN_TRAITS
from runners.jobs.specs import ScriptJob
from runners.models.own.calls import Call
from runners.models.own.snapshot import Snapshot
from runners.models.own.traits import describe_own
from runners.recipe import CannotFollow

_FOR_TRUTH: list[Callable[[], None]] = []


class Described(CannotFollow):
    """Stops the script, as anything does that it need not go on with."""


def repeat_for_truth(redirect: Callable[[], None]) -> None:
    """Has a function called in each process that loads the model's copy, for what its framework sets up."""
    _FOR_TRUTH.append(redirect)


def describe_at_first_call(host: Host, watch: PassWatch) -> None:
    job = host.job
    if host.fit:
        refuse_large_models()

    def on_root(model: nn.Module, outermost: nn.Module) -> None:
        def on_call(_model: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            hook.remove()
            if job.run == SURVEY:
                raise Described("a run that only finds its model")
            watch.enters(model)
            call = Call.of(argument_names(model), arguments, options)
            for_cuda: list[Callable[[], None]] = [partial(treat_cpus_as_gpus, 1)] if is_redirected() else []
            redirections = (*for_cuda, *_FOR_TRUTH)
            _describe(job, Snapshot(model, call, dist.is_initialized(), redirections), outermost)
            raise Described("a run that only builds its model")

        watch.has_model = True
        hook = model.register_forward_pre_hook(as_hook(on_call), with_kwargs=True, prepend=True)

    find_root(on_root)


def _describe(job: ScriptJob, snapshot: Snapshot, outermost: nn.Module) -> None:
    try:
        with _gathered(snapshot.model):
            snapshot.save(job.folder / OWN_MODEL, outermost)
        describe_own(Snapshot.load(job.folder / OWN_MODEL)).write(job.folder / OWN_TRAITS)
    except CannotFollow:
        raise
    except Exception as error:  # from the script's own code, or from what its model holds
        traceback.print_exc()
        name = type(snapshot.model).__name__
        raise CannotFollow(f"{name}, since no copy of it runs alone: {summarize(error)[:300]}") from None


def _gathered(model: nn.Module) -> AbstractContextManager[Any]:
    """ZeRO-3 empties its parameters between their uses, even on one rank."""
    if not (sharded := [parameter for parameter in model.parameters() if hasattr(parameter, "ds_id")]):
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(sharded)
