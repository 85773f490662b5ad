"""Chooses the adapter for the cell's model."""

from collections.abc import Callable

from runners.backends.script.models.hf_calls import HfAdapter
from runners.backends.script.passes.watch import PassWatch
from runners.jobs.specs import ScriptJob


def watch_models(job: ScriptJob, watch: PassWatch, may_reveal_adapters: Callable[[], bool]) -> None:
    """`may_reveal_adapters` says whether a new LoRA adapter's B may be drawn at random."""
    HfAdapter(job.cell, watch, may_reveal_adapters)
