"""The job that makes the reference of a script afterwards, from what its ranks recorded."""

from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file

from runners.cell import Cell, Check
from runners.declared.phases import EVERY_STEP, FORWARD, TRAINED, UNTRAINED
from runners.declared.prompts import MIN_TOKENS
from runners.errors import UsageError
from runners.jobs.outputs import REPLAYED, Replayed
from runners.jobs.reference import ReferenceSpec
from runners.jobs.specs import ReferenceJob, ReplayJob
from runners.judge.assemble import whole
from runners.judge.reference.job import write_reference
from runners.judge.scripts import script_steps
from runners.judge.scripts.first_weights import write_first_weights
from runners.judge.scripts.own_class import own_class_results
from runners.judge.scripts.script_loss import read_loss
from runners.judge.scripts.script_steps import Steps, results_where
from runners.notes import not_tested, not_witnessed
from runners.observe.pieces import Kind
from runners.result import CheckResult, Status, unmeasured
from runners.trace.reader import Trace
from runners.trace.records import HeldModel
from runners.traits import OWN


def run(job: ReplayJob) -> None:
    _replay(job, Trace(job.trace)).write(job.folder / REPLAYED)


def _replay(job: ReplayJob, trace: Trace) -> Replayed:
    planned, held = job.cell, trace.model
    if trace.obstacle:
        reason = f"the truth cannot follow {trace.obstacle}"
        return Replayed(cell=planned, results=unmeasured(planned.runnable, Status.UNJUDGED, reason))
    assert held
    if len(trace.replicas) != planned.layout.dp:
        return Replayed(cell=planned, results=_too_many_batches(planned, trace))
    _require_testable_data(trace.steps)
    missing = [name for name in planned.model.traits.parameters.shapes if name not in held.drawn]
    if planned.model.is_own and missing:
        reason = f"no rank holds {missing[0]}. A pipeline's modules must keep the names of the whole model's"
        return Replayed(cell=planned, results=unmeasured(planned.runnable, Status.UNJUDGED, reason))
    cell = script_steps.with_recipe(held.applied_to(planned), trace.steps)
    cell = _with_adapter_file(cell, held, trace, job.folder / "adapter.bin")
    drawn = write_first_weights(job.but(cell=cell), trace) if held.drawn else None
    job = job.but(cell=cell, weights=drawn or job.weights)
    results: dict[Check, CheckResult] = {}
    if cell.model.is_own:
        for result in own_class_results(job, trace.batch):
            results.setdefault(result.check, result)
        job = job.but(cell=cell.without(results))
    loss = read_loss(job, trace)
    unfollowed = script_steps.unfollowed(planned, trace.steps)
    for result in (*_absent(planned, held, trace.steps), *loss.results, *unfollowed):
        results.setdefault(result.check, result)
    cell = loss.cell.but(checks=tuple(check for check in cell.runnable if check not in results))
    spec = ReferenceSpec.of(cell).but(runs_forward=FORWARD in cell.recorded)  # no other cell shares it
    write_reference(
        ReferenceJob(folder=job.folder, spec=spec, device=job.device, weights=job.weights), trace.batch
    )
    notes = (*_notes(planned, cell, held, trace.steps), *loss.notes)
    return Replayed(
        cell=cell, results=tuple(results.values()), weights=drawn, unknown_loss=loss.unknown, notes=notes
    )


def _too_many_batches(cell: Cell, trace: Trace) -> list[CheckResult]:
    reason = (
        f"the ranks train on {len(trace.replicas)} different batches, where {cell.layout.name} has "
        f"{cell.layout.dp}. Ranks that share one copy of the model must be given the same tokens"
    )
    return [CheckResult(check=check, status=Status.FAIL, reason=reason) for check in cell.runnable]


def _require_testable_data(steps: Steps) -> None:
    if not all(step.batch.num_labels for step in steps):
        raise UsageError(
            "A step of the script has no labelled token. Check its labels, and its maximum length."
        )
    if not any(len(set(document.ids)) > 1 for document in steps[0].batch.documents):
        raise UsageError(
            "Each document of the script is one token or repeats one, so attention is not tested."
        )


def _absent(cell: Cell, held: HeldModel, steps: Steps) -> Iterator[CheckResult]:
    """The checks of what the script did not do."""
    if len(steps) < cell.num_steps:
        reason = f"the script exited early, after step {len(steps)}; give it more data, or lower steps="
        yield from results_where(
            cell, lambda spec: spec.records.keys() & {EVERY_STEP, TRAINED}, Status.ERROR, reason
        )
    if not all(rank.has_logits for rank in steps[0].ranks):
        reason = "the script's loss is fused, and makes no logits"
        yield from results_where(cell, lambda spec: spec.name == "logits", Status.UNSUPPORTED, reason)
    if held.zero_stage == 3 and not cell.layout.zero and cell.layout.tp == 1:
        reason = "the script shards every weight, so nothing is replicated"
        yield from results_where(cell, lambda spec: spec.needs_replicas, Status.UNSUPPORTED, reason)


def _with_adapter_file(cell: Cell, held: HeldModel, trace: Trace, file: Path) -> Cell:
    """An adapter that the script made itself starts from the values that its first rank had."""
    if not (adapter := cell.model.adapter):
        return cell
    recording = trace.open(UNTRAINED)
    parameters = cell.model.traits.parameters
    weights = {
        parameters[name].stored_as or name: whole(recording.pieces(Kind.WEIGHT, name), shape).values.float()
        for name, shape in held.adapter_shapes.items()
    }
    save_file(weights, file)
    return cell.but(model=cell.model.but(adapter=adapter.but(file=file)))


def _notes(planned: Cell, cell: Cell, held: HeldModel, steps: Steps) -> Iterator[str]:
    name, layout, parameters = cell.backend.name, cell.layout, cell.model.traits.parameters
    yield "A script brings its own data, so the cell's input does not apply to it."
    if cell.model.is_own:
        yield not_tested(
            "With model=own the script's class is its own truth. It was tested for causality, "
            "independent rows and its backward pass, and not for being the architecture that you meant."
        )
    elif cell.model.name == OWN:
        kind = cell.model.traits.model_type
        yield f"The truth of {name} is Hugging Face's {kind}, with the settings of the script's GPTModel."
    if parameters.shapes.keys() <= set(held.drawn):
        yield f"{name} draws its own weights, so `weights` compares its ranks with each other and the layout."
    if steps[0].batch.num_tokens < MIN_TOKENS:
        yield f"A step of {name} has fewer than {MIN_TOKENS} tokens, so its ratios are noisier than usual."
    if held.zero_stage and not layout.zero and layout.dp > 1:
        yield f"At {layout.name}, {name} really runs {layout.but(zero=held.zero_stage).name}."
    frozen = [key for key, parameter in parameters.parameters.items() if not parameter.trains]
    if frozen and not (held.adapter or cell.backend.frozen):
        yield f"{name} freezes {len(frozen)} of the parameters, starting with {frozen[0]}."
    if count := script_steps.num_skipped(steps):
        yield f"{name} skipped {count} of its steps, in which the gradient was not finite."
    if planned.autocasts and not held.autocasts:
        yield not_witnessed(name, "autocast, because the script's forward pass runs without it")
