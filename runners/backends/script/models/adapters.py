"""Chooses the adapter for the cell's model."""

from collections.abc import Callable

from runners.backends.script.hosting.host import Host
from runners.backends.script.models.fsdp import watch_flat_parameters
from runners.backends.script.models.hf_calls import HfAdapter
from runners.backends.script.models.own_build import describe_at_first_call
from runners.backends.script.models.own_calls import OwnAdapter
from runners.backends.script.passes.watch import PassWatch


def watch_models(host: Host, watch: PassWatch, may_reveal_adapters: Callable[[], bool]) -> None:
    """`may_reveal_adapters` says whether a new LoRA adapter's B may be drawn at random."""
    watch_flat_parameters()
    job, model = host.job, host.job.cell.model
    if not model.is_own:
        HfAdapter(job, watch, may_reveal_adapters)
        return
    watch.wanted = "With model=own it must call a module, as model(ids), with token ids [rows, length]"
    if model.pickled:
        OwnAdapter(job, watch)
    else:
        describe_at_first_call(host, watch)
