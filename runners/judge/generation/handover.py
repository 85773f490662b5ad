"""The job that writes what a trainer hands to its sampler at each update."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from runners.cell import Cell
from runners.declared.phases import handed_phases
from runners.generation import adapter_folder
from runners.jobs.specs import HandoverJob
from runners.judge.assemble import Malformed, whole
from runners.judge.findings import Finding, broken
from runners.models.checkpoint.pretrained import load_pretrained, save_checkpoint
from runners.models.checkpoint.source import Source, open_source
from runners.models.hf.adapters import add_adapter, merged_parameters, write_adapter
from runners.models.hf.config import load_config
from runners.models.hf.wrapped_names import plain_parameters
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.trace.reader import Trace


def run(job: HandoverJob) -> None:
    """It stops where the export is not the trained model. The judge then says why."""
    cell, source = job.cell, open_source(job.cell, job.weights)
    for number, folder in enumerate(job.handovers):
        weights, findings = trained_weights(cell, source, Trace(job.trace), number)
        if findings:
            return
        if cell.model.adapter:
            write_adapter(cell.model, weights, adapter_folder(folder))
        if not cell.sampler_cell.model.adapter:
            whole_model = _merged(cell, source, weights) if cell.model.adapter else weights
            save_checkpoint(cell.model, whole_model, folder)


def trained_weights(
    cell: Cell, source: Source, trace: Trace, update: int
) -> tuple[dict[str, Tensor], list[Finding]]:
    """The trainer's weights for this update, and what is wrong with them or with its `export`."""
    held, exported = handed_phases(update, cell.updates)
    trained = trace.open(held)
    weights = {name: source.read(name) for name in source.buffers}
    for name in [*source.shapes, *(name for name in source.buffers if name in trained.names(Kind.WEIGHT))]:
        try:
            assembly = whole(trained.pieces(Kind.WEIGHT, name), source.tensors[name])
        except Malformed as problem:
            return {}, [broken(name, f"after training, {problem}")]
        if conflict := assembly.conflict:
            return {}, [broken(name, "after training, ranks {} and {} differ".format(*conflict.ranks))]
        weights[name] = spill.keep(assembly.values, source.dtype_of(name))
    if not cell.backend.export or cell.model.adapter:
        return weights, []
    return weights, list(_export_faults(trace.open(exported), weights, source))


def _export_faults(exported: Recording, weights: dict[str, Tensor], source: Source) -> Iterator[Finding]:
    for name, trained in weights.items():
        try:
            values = whole(exported.pieces(Kind.WEIGHT, name), trained.shape, trained).values
        except Malformed as problem:
            yield broken(name, f"in the export, {problem}, as when a shard is not gathered")
            continue
        if not values.to(trained.dtype).equal(trained):
            is_stale = values.to(trained.dtype).equal(source.read(name))
            what = "the weight from before training" if is_stale else "another weight"
            yield broken(name, f"the export returns {what}")


@torch.no_grad()
def _merged(cell: Cell, source: Source, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By peft, as RL frameworks merge. The sampler is then compared with the unmerged model."""
    assert cell.model.adapter
    model = load_pretrained(cell.model, source, load_config(cell.model), dtype=source.dtype)
    wrapper = add_adapter(model, cell.model.adapter.config)
    for name, parameter in plain_parameters(model, source.canonical):
        parameter.data = weights[name].clone()
    return {name: weights[name] for name in source.buffers} | merged_parameters(wrapper, source.canonical)
