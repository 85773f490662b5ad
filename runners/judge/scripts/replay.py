"""The job that makes the reference of a script afterwards, from what its ranks recorded."""

from collections.abc import Callable, Iterator, Sequence

from safetensors.torch import save_file

from runners.cell import Cell, Check
from runners.declared.check_specs import CHECK_SPECS, CheckSpec
from runners.declared.phases import EVERY_STEP, TRAINED, UNTRAINED
from runners.declared.prompts import MIN_TOKENS
from runners.errors import UsageError
from runners.jobs.specs import Replayed, ReplayJob
from runners.judge.assemble import whole
from runners.judge.reference.job import write_reference
from runners.judge.reference.plan import PLAN_FILE, Plan, StepPlan
from runners.judge.scripts.script_loss import why_unknown, with_recorded_gradients
from runners.judge.scripts.script_steps import (
    Steps,
    clip_by_hand,
    dropped_batches,
    dropped_step_faults,
    num_skipped,
    static_scale,
    unexplained_skip,
)
from runners.models.batch import Batch
from runners.models.training.transcript import HeldModel, RecordedStep, Transcript, transcript_file
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.recipe import NO_CLIP, RECORDED
from runners.result import CheckResult, Status, unmeasured


def run(job: ReplayJob) -> None:
    cell = job.cell
    transcripts = [Transcript.read(transcript_file(job.ranks, rank)) for rank in range(cell.layout.num_ranks)]
    if obstacle := next(filter(None, (each.obstacle for each in transcripts)), None):
        unjudged = unmeasured(cell.runnable, Status.UNJUDGED, f"the truth cannot follow {obstacle}")
        Replayed(cell=cell, results=unjudged).write(job.folder / "replayed.json")
        return
    held, steps = transcripts[0].model, list(zip(*(each.steps for each in transcripts), strict=False))
    assert held
    plan = Plan(
        steps=[_plan_step(ranks, transcripts[0].padding_ids) for ranks in steps],
        nan_faults=list(dropped_step_faults(cell, steps)),
        is_loss_unseen=any(rank.loss_shape == "unseen" for rank in steps[0]),
        had_noise=any(transcript.had_noise for transcript in transcripts),
    )
    if not all(step.batch.num_labels for step in plan.steps):
        raise UsageError(
            "A step of the script has no labelled token. Check its labels, and its maximum length."
        )
    if not any(len(set(document.ids)) > 1 for document in plan.steps[0].batch.documents):
        raise UsageError(
            "Each document of the script is one token or repeats one, so attention is not tested."
        )
    if cell.num_steps and not cell.objective.function:
        plan = plan.but(unknown_loss=why_unknown(job, plan.steps, steps))
    is_recorded = bool(plan.unknown_loss) or cell.objective.function == RECORDED
    results: dict[Check, CheckResult] = {}
    for result in (*_absent(cell, held, steps), *_unfollowed(cell, plan, steps, is_recorded)):
        results.setdefault(result.check, result)
    cell = _with_training(held.applied_to(cell), plan, steps[0])
    cell = _with_adapter_file(cell, held, job).but(
        checks=[check for check in cell.runnable if check not in results]
    )
    if is_recorded and cell.num_steps:
        cell = with_recorded_gradients(job.but(cell=cell), plan.steps, steps[0][0].rescaled)
    plan.write(job.folder / PLAN_FILE)
    write_reference(job.but(cell=cell), plan.steps[0].batch)
    replayed = Replayed(
        cell=cell,
        results=list(results.values()),
        notes=list(_notes(job.cell, cell, held, plan.steps[0].batch, steps)),
    )
    replayed.write(job.folder / "replayed.json")


def _plan_step(ranks: Sequence[RecordedStep], padding_ids: tuple[int, ...]) -> StepPlan:
    first = ranks[0]
    return StepPlan(
        batch=Batch(rows=[row for each in ranks for row in each.rows]),
        rate=max((group.rate for group in first.groups), default=0.0),
        clip=NO_CLIP if first.clip is None else first.clip,
        groups=first.groups,
        kept=[each.kept for each in ranks if each.kept is not None],
        obstacle=first.clip_obstacle or first.optimizer_obstacle,
        follows_clip=not first.clip_obstacle,
        needs_masters=first.needs_masters,
        padding_ids=padding_ids,
        forward_doubts=list(dict.fromkeys(doubt for each in ranks for doubt in each.forward_doubts)),
        training_doubts=list(dict.fromkeys(doubt for each in ranks for doubt in each.training_doubts)),
    )


def _results(
    cell: Cell, holds: Callable[[CheckSpec], object], status: Status, reason: str
) -> list[CheckResult]:
    return unmeasured([check for check in cell.runnable if holds(CHECK_SPECS[check])], status, reason)


def _needs_all_steps(spec: CheckSpec) -> bool:
    return not spec.records.keys().isdisjoint({EVERY_STEP, TRAINED})


def _absent(cell: Cell, held: HeldModel, steps: Steps) -> Iterator[CheckResult]:
    """The checks of what the script did not do."""
    if len(steps) < cell.num_steps:
        reason = f"the script exited early, after step {len(steps)}; give it more data, or lower steps="
        yield from _results(cell, _needs_all_steps, Status.ERROR, reason)
    if not all(rank.has_logits for rank in steps[0]):
        reason = "the script's loss is fused, and makes no logits"
        yield from _results(cell, lambda spec: spec.name == "logits", Status.UNSUPPORTED, reason)
    if held.zero_stage == 3 and not cell.layout.zero:
        reason = "the script shards every weight, so nothing is replicated"
        yield from _results(cell, lambda spec: spec.needs_replicas, Status.UNSUPPORTED, reason)


def _unfollowed(cell: Cell, plan: Plan, steps: Steps, is_recorded: bool) -> Iterator[CheckResult]:
    """The checks of what the script did, and the truth cannot."""
    if is_recorded and not all(rank.has_whole_gradient for ranks in steps for rank in ranks):
        reason = (
            "the script's loss is no mean cross entropy, and some of its gradient goes past the logits, "
            "so `objective: recorded` cannot stand in for it. Give the file a function as its `objective`"
        )
        yield from _results(cell, lambda spec: spec.judges_training, Status.UNJUDGED, reason)
    for number, (step, ranks) in enumerate(zip(plan.steps, steps, strict=True)):
        if clip := clip_by_hand(cell, step.batch, ranks):
            reason = f"the truth cannot follow {clip}; it follows torch's clip_grad_norm_"
            yield from _results(cell, lambda spec: spec.judges_updates, Status.UNJUDGED, reason)
            if not number:
                yield from _results(cell, lambda spec: spec.name == "grads", Status.UNJUDGED, reason)
    # Larger rates than the script's own can make a gradient jump.
    if not (cell.recipe.is_raised or plan.nan_faults) and (
        doubt := dropped_batches(steps) or unexplained_skip(steps)
    ):
        yield from _results(cell, lambda spec: spec.judges_updates, Status.UNJUDGED, doubt)


def _with_training(cell: Cell, plan: Plan, first: Sequence[RecordedStep]) -> Cell:
    recipe = next((group.recipe for group in first[0].groups if group.recipe), cell.recipe).but(
        rate_factor=1.0, decay_factor=1.0
    )
    loss_scale = first[0].loss_scale * (static_scale(first[0]) if cell.dtype.name == "fp16" else 1)
    clip = plan.steps[0].clip
    recipe = recipe.but(
        rates=tuple(abs(step.rate) for step in plan.steps), clip=0.0 if clip >= NO_CLIP else clip
    )
    objective, coefficient = cell.objective, max(rank.balancing_coefficient for rank in first)
    if coefficient and cell.backend.balancing_loss != "none" and cell.model.traits.routers:
        definition = cell.backend.balancing_loss or "pooled"
        objective = objective.but(balancing_loss=definition, balancing_coefficient=coefficient)
    return cell.but(recipe=recipe, objective=objective, dtype=cell.dtype.but(loss_scale=loss_scale))


def _with_adapter_file(cell: Cell, held: HeldModel, job: ReplayJob) -> Cell:
    """An adapter that the script made itself starts from the values that its first rank had."""
    if not (adapter := cell.model.adapter):
        return cell
    recording, file = Recording.open(job.ranks, UNTRAINED, cell.layout.num_ranks), job.folder / "adapter.bin"
    parameters = cell.model.traits.parameters
    weights = {
        parameters[name].stored_as or name: whole(recording.pieces(Kind.WEIGHT, name), shape).values.float()
        for name, shape in held.adapter_shapes.items()
    }
    save_file(weights, file)
    return cell.but(model=cell.model.but(adapter=adapter.but(file=file)))


def _notes(planned: Cell, cell: Cell, held: HeldModel, batch: Batch, steps: Steps) -> Iterator[str]:
    name, layout, parameters = cell.backend.name, cell.layout, cell.model.traits.parameters
    yield "A script brings its own data, so the cell's input does not apply to it."
    if batch.num_tokens < MIN_TOKENS:
        yield f"A step of {name} has fewer than {MIN_TOKENS} tokens, so its ratios are noisier than usual."
    if held.zero_stage and not layout.zero and layout.dp > 1:
        yield f"At {layout.name}, {name} really runs {layout.but(zero=held.zero_stage).name}."
    frozen = [each for each in parameters.parameters if not parameters[each].trains]
    if frozen and not (held.adapter or cell.backend.frozen):
        yield f"{name} freezes {len(frozen)} of the parameters, starting with {frozen[0]}."
    if count := num_skipped(steps):
        yield f"{name} skipped {count} of its steps, in which the gradient was not finite."
    if planned.objective.function == RECORDED:
        yield f"Not witnessed on {name}: its loss, because `objective: recorded` takes its word for that."
    if planned.autocasts and not held.autocasts:
        yield f"Not witnessed on {name}: autocast, because the script's forward pass runs without it."
