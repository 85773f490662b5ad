"""After training with an adapter, the model that it is merged into must compute what the unmerged one does.

The truth never merges: a fault in peft's merge would be on both sides.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from runners.cell import Cell
from runners.declared.phases import FORWARD, MERGED
from runners.judge.assemble import Malformed, whole
from runners.judge.compare.activations import Comparer
from runners.judge.compare.parameters import ParameterComparer
from runners.judge.compare.split import unexpected_names
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, explained, failures
from runners.judge.floors.distances import LEAST_SIZE, at_least, parameter_errors
from runners.judge.floors.parameter_floors import ParameterFloor
from runners.judge.training.merged_layers import UnmergedLayers
from runners.models.checkpoint.pretrained import save_checkpoint
from runners.models.checkpoint.source import open_source
from runners.models.training.trainable import with_parameters
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.observe.sink import Sink
from runners.parameters import ParameterSet, Role

Weights = Mapping[str, Tensor]


def compare_merged(evidence: Evidence, comparer: Comparer, masters: Weights) -> list[Finding]:
    """`masters` are those after the last step. Ranks that went on training have recorded later ones."""
    tie = _adapted_tie(evidence.traits.parameters)
    if not evidence.has(MERGED):
        if not evidence.trace.chose_its_tokens:
            evidence.not_witnessed("the merged export", "the backend gave none")
        elif tie:
            why = f"the script makes none. Before you merge, untie {tie[1]} from {tie[0]}"
            evidence.not_witnessed("the merged export", why)
        return []
    recording = evidence.ranks(MERGED)
    evidence.release_comparison()
    merged, findings = _read_merged(evidence, recording)
    if findings:
        return findings
    if recording.names(Kind.MASTER):
        masters = {name: evidence.in_fp32(recording, Kind.MASTER, name) for name in masters}
    findings = _compare_layers(evidence, comparer, masters, merged)
    if not failures(findings):
        findings += _compare_logits(evidence, comparer, masters, merged)
    wrong = {finding.where for finding in failures(findings)}
    if tie and wrong & {*tie, evidence.traits.anatomy.head} and merged[tie[0]].equal(merged[tie[1]]):
        cause = (
            f"the merged model ties {tie[1]} to {tie[0]}, and one tied weight cannot hold what the adapter "
            "does to each. Give the head its own weight before the merge"
        )
        return explained(findings, cause)
    return findings


def _adapted_tie(parameters: ParameterSet) -> tuple[str, str] | None:
    """The two names of a tied weight, if LoRA adds to either."""
    adapted = {name.partition(".lora_")[0] for name in parameters.with_role(Role.ADAPTER)}
    for alias, name in parameters.first_names.items():
        if alias != name and adapted & {alias.rpartition(".")[0], name.rpartition(".")[0]}:
            return name, alias
    return None


def _read_merged(evidence: Evidence, recording: Recording) -> tuple[dict[str, Tensor], list[Finding]]:
    """The weights under all their names, and what is amiss with them. A tied one need be given only once."""
    source, given = evidence.source, recording.names(Kind.WEIGHT)
    merged: dict[str, Tensor] = {}
    problems = []
    described = evidence.traits.parameters
    buffers = {name: described.buffers[name] for name in source.buffers if name in given}
    for name, parameter in (described.parameters | buffers).items():
        if parameter.role is Role.ADAPTER:
            continue
        aliases = [name, *parameter.tied_names]
        stored = [alias for alias in aliases if alias in given] or [name]
        try:
            read = {alias: _as_saved(evidence, recording, alias) for alias in stored}
        except Malformed as problem:
            problems.append(broken(name, f"its merged weight: {problem}"))
            continue
        merged |= {alias: read.get(alias, read[stored[0]]) for alias in aliases}
    known = {name: None for name in source.canonical if name not in source.adapter}
    return merged, [*problems, *unexpected_names(given, known)]


def _as_saved(evidence: Evidence, recording: Recording, alias: str) -> Tensor:
    source, name = evidence.source, evidence.source.canonical[alias]
    assembly = whole(recording.pieces(Kind.WEIGHT, alias), source.tensors[name])
    if assembly.conflict:
        raise Malformed("ranks {} and {} have different values".format(*assembly.conflict.ranks))
    return spill.keep(assembly.values, source.dtype_of(name))


def _compare_layers(
    evidence: Evidence, comparer: Comparer, masters: Weights, merged: Weights
) -> list[Finding]:
    weights = ParameterComparer(comparer, "merged weight")
    layers = UnmergedLayers(evidence.cell.model, evidence.source, masters)
    for name, values, truth, rounded in layers.views(merged):
        size = max(spill.exact_norm(truth), LEAST_SIZE)
        floor = at_least(parameter_errors(rounded, truth, size).rms, comparer.least_floor)
        weights.add(name, values, truth, size, ParameterFloor(floor))
    return weights.findings()


def _compare_logits(
    evidence: Evidence, comparer: Comparer, masters: Weights, merged: Weights
) -> list[Finding]:
    """The merged model is saved and opened again. It runs in fp64, so that its weights alone are judged."""
    cell, batch = evidence.cell.but(checks=("logits",)), evidence.batch
    comparison = evidence.compare(cell, evidence.source, batch)
    comparison.set_weights(masters)
    reference = comparison.run()
    del comparison
    plain, source = _without_adapter(cell, merged), evidence.source
    weights = {name: merged[name] for name in plain.model.traits.parameters.parameters}
    weights |= {name: merged[name] if name in merged else source.read(name) for name in source.buffers}
    with tempfile.TemporaryDirectory(dir=evidence.job.folder) as folder:
        save_checkpoint(plain.model, weights, Path(folder))
        opened = evidence.truth(plain, open_source(plain, Path(folder)))
        opened.forward(batch, sink := Sink({Kind.LOGITS}), reference.routing(FORWARD))
    findings = Comparer(cell, reference, comparer.tolerance).by_token(
        evidence.traits.anatomy.head, (FORWARD, Kind.LOGITS, ""), Recording.of(sink).pieces(Kind.LOGITS), 1
    )
    return explained(findings, "the merged model does not give the unmerged one's logits")


def _without_adapter(cell: Cell, merged: Weights) -> Cell:
    """The cell of the merged model. transformers leaves weights untied that a checkpoint stores apart."""
    described, model = cell.model.traits.parameters, cell.model.but(adapter=None)
    first_names = {alias: name for alias, name in described.first_names.items() if alias in merged}
    pairs = ((merged[alias], merged[name]) for alias, name in first_names.items())
    if all(one is other or one.equal(other) for one, other in pairs):
        parameters = {name: described[name] for name in first_names.values()}
    else:
        model = model.but(config=model.config | {"tie_word_embeddings": False})
        parameters = {
            alias: described[name].but(
                tied_names=(), stored_as=described[name].stored_as if alias == name else None
            )
            for alias, name in first_names.items()
        }
    return with_parameters(cell.but(model=model), parameters)
