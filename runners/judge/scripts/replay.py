"""The job that makes the reference of a script afterwards, from what its ranks recorded."""

from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors.torch import save_file

from runners.cell import Cell, Check
from runners.declared.check_specs import CHECK_SPECS, CheckSpec
from runners.declared.phases import EVERY_STEP, TRAINED, UNTRAINED
from runners.declared.prompts import MIN_TOKENS
from runners.errors import UsageError
from runners.jobs.outputs import REPLAYED, Replayed
from runners.jobs.reference import ReferenceSpec
from runners.jobs.specs import ReferenceJob, ReplayJob
from runners.judge.assemble import whole
from runners.judge.reference.job import write_reference
from runners.judge.scripts import script_steps
from runners.judge.scripts.script_loss import why_unknown, with_recorded_gradients
from runners.judge.scripts.script_steps import Steps
from runners.notes import not_witnessed
from runners.observe.pieces import Kind
from runners.recipe import NO_CLIP, RECORDED
from runners.result import CheckResult, Status, unmeasured
from runners.trace.reader import Trace
from runners.trace.records import HeldModel


def run(job: ReplayJob) -> None:
    _replay(job, Trace(job.trace)).write(job.folder / REPLAYED)


def _replay(job: ReplayJob, trace: Trace) -> Replayed:
    cell, held = job.cell, trace.first.model
    if trace.obstacle:
        reason = f"the truth cannot follow {trace.obstacle}"
        return Replayed(cell=cell, results=unmeasured(cell.runnable, Status.UNJUDGED, reason))
    assert held
    _require_testable_data(trace.steps)
    unknown_loss = why_unknown(cell, trace) if cell.num_steps and not cell.objective.function else None
    is_recorded = bool(unknown_loss) or cell.objective.function == RECORDED
    results: dict[Check, CheckResult] = {}
    for result in (*_absent(cell, held, trace.steps), *_unfollowed(cell, trace.steps, is_recorded)):
        results.setdefault(result.check, result)
    cell = _with_training(held.applied_to(cell), trace.steps)
    cell = _with_adapter_file(cell, held, trace, job.folder / "adapter.bin")
    cell = cell.but(checks=tuple(check for check in cell.runnable if check not in results))
    if is_recorded and cell.num_steps:
        cell = with_recorded_gradients(job.but(cell=cell), trace)
    spec = ReferenceSpec.of(cell)
    write_reference(
        ReferenceJob(folder=job.folder, spec=spec, device=job.device, weights=job.weights), trace.batch
    )
    notes = tuple(_notes(job.cell, cell, held, trace.steps))
    return Replayed(cell=cell, results=tuple(results.values()), unknown_loss=unknown_loss, notes=notes)


def _require_testable_data(steps: Steps) -> None:
    if not all(step.batch.num_labels for step in steps):
        raise UsageError(
            "A step of the script has no labelled token. Check its labels, and its maximum length."
        )
    if not any(len(set(document.ids)) > 1 for document in steps[0].batch.documents):
        raise UsageError(
            "Each document of the script is one token or repeats one, so attention is not tested."
        )


def _results(
    cell: Cell, holds: Callable[[CheckSpec], object], status: Status, reason: str
) -> list[CheckResult]:
    return unmeasured([check for check in cell.runnable if holds(CHECK_SPECS[check])], status, reason)


def _absent(cell: Cell, held: HeldModel, steps: Steps) -> Iterator[CheckResult]:
    """The checks of what the script did not do."""
    if len(steps) < cell.num_steps:
        reason = f"the script exited early, after step {len(steps)}; give it more data, or lower steps="
        yield from _results(
            cell, lambda spec: spec.records.keys() & {EVERY_STEP, TRAINED}, Status.ERROR, reason
        )
    if not all(rank.has_logits for rank in steps[0].ranks):
        reason = "the script's loss is fused, and makes no logits"
        yield from _results(cell, lambda spec: spec.name == "logits", Status.UNSUPPORTED, reason)
    if held.zero_stage == 3 and not cell.layout.zero:
        reason = "the script shards every weight, so nothing is replicated"
        yield from _results(cell, lambda spec: spec.needs_replicas, Status.UNSUPPORTED, reason)


def _unfollowed(cell: Cell, steps: Steps, is_recorded: bool) -> Iterator[CheckResult]:
    """The checks of what the script did, and the truth cannot."""
    if is_recorded and not all(rank.has_whole_gradient for step in steps for rank in step.ranks):
        reason = (
            "the script's loss is no mean cross entropy, and some of its gradient goes past the logits, "
            "so `objective: recorded` cannot stand in for it. Give the file a function as its `objective`"
        )
        yield from _results(cell, lambda spec: spec.judges_training, Status.UNJUDGED, reason)
    for number, step in enumerate(steps):
        if clip := script_steps.clip_by_hand(cell, step):
            reason = f"the truth cannot follow {clip}; it follows torch's clip_grad_norm_"
            yield from _results(cell, lambda spec: spec.judges_updates, Status.UNJUDGED, reason)
            if not number:
                yield from _results(cell, lambda spec: spec.name == "grads", Status.UNJUDGED, reason)
    # Larger rates than the script's own can make a gradient jump.
    if not (cell.recipe.is_raised or any(script_steps.dropped_step_faults(cell, steps))) and (
        doubt := script_steps.dropped_batches(steps) or script_steps.unexplained_skip(steps)
    ):
        yield from _results(cell, lambda spec: spec.judges_updates, Status.UNJUDGED, doubt)


def _with_training(cell: Cell, steps: Steps) -> Cell:
    """The cell with the script's own optimizer, clip, loss scale and balancing loss."""
    first = steps[0].first
    recipe = next((group.recipe for group in first.groups or () if group.recipe), cell.recipe).but(
        rate_factor=1.0, decay_factor=1.0
    )
    loss_scale = first.loss_scale * (script_steps.static_scale(first) if cell.dtype.name == "fp16" else 1)
    clip = first.clip
    recipe = recipe.but(rates=tuple(abs(step.rate) for step in steps), clip=0.0 if clip >= NO_CLIP else clip)
    objective, coefficient = cell.objective, max(rank.balancing_coefficient for rank in steps[0].ranks)
    if coefficient and cell.backend.balancing_loss != "none" and cell.model.traits.routers:
        definition = cell.backend.balancing_loss or "pooled"
        objective = objective.but(balancing_loss=definition, balancing_coefficient=coefficient)
    return cell.but(recipe=recipe, objective=objective, dtype=cell.dtype.but(loss_scale=loss_scale))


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
    if steps[0].batch.num_tokens < MIN_TOKENS:
        yield f"A step of {name} has fewer than {MIN_TOKENS} tokens, so its ratios are noisier than usual."
    if held.zero_stage and not layout.zero and layout.dp > 1:
        yield f"At {layout.name}, {name} really runs {layout.but(zero=held.zero_stage).name}."
    frozen = [key for key, parameter in parameters.parameters.items() if not parameter.trains]
    if frozen and not (held.adapter or cell.backend.frozen):
        yield f"{name} freezes {len(frozen)} of the parameters, starting with {frozen[0]}."
    if count := script_steps.num_skipped(steps):
        yield f"{name} skipped {count} of its steps, in which the gradient was not finite."
    if planned.objective.function == RECORDED:
        yield not_witnessed(name, "its loss, because `objective: recorded` takes its word for that")
    if planned.autocasts and not held.autocasts:
        yield not_witnessed(name, "autocast, because the script's forward pass runs without it")
