"""The job that makes the reference of a script afterwards, from what its ranks recorded."""

from collections.abc import Iterator, Sequence

from safetensors.torch import save_file

from runners.cell import Cell, Check
from runners.check_specs import CHECK_SPECS
from runners.errors import UsageError
from runners.jobs import Replayed, ReplayJob
from runners.judge.assemble import whole
from runners.judge.plan import PLAN_FILE, Plan, StepPlan
from runners.judge.reference import write_reference
from runners.models.batch import Batch
from runners.models.transcript import HeldModel, RecordedStep, Transcript, transcript_file
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.phases import EVERY_STEP, TRAINED, UNTRAINED
from runners.prompts import MIN_TOKENS
from runners.recipe import NO_CLIP
from runners.result import CheckResult, Status, unmeasured


def run(job: ReplayJob) -> None:
    cell = job.cell
    transcripts = [Transcript.read(transcript_file(job.ranks, rank)) for rank in range(cell.layout.num_ranks)]
    if obstacle := next(filter(None, (each.obstacle for each in transcripts)), None):
        unsupported = unmeasured(cell.runnable, Status.UNSUPPORTED, f"the truth cannot follow {obstacle}")
        Replayed(cell=cell, results=unsupported).write(job.folder / "replayed.json")
        return
    held, steps = transcripts[0].model, list(zip(*(each.steps for each in transcripts), strict=False))
    assert held
    plan = Plan(steps=[_plan_step(ranks, transcripts[0].padding_ids) for ranks in steps])
    if not all(step.batch.num_labels for step in plan.steps):
        raise UsageError(
            "A step of the script has no labelled token. Check its labels, and its maximum length."
        )
    if not any(len(set(document.ids)) > 1 for document in plan.steps[0].batch.documents):
        raise UsageError(
            "Each document of the script is one token or repeats one, so attention is not tested."
        )
    results = {result.check: result for result in _unmeasurable(cell, held, steps)}
    cell = _with_training(held.applied_to(cell), plan, steps[0])
    cell = _with_adapter_file(cell, held, job).but(
        checks=[check for check in cell.runnable if check not in results]
    )
    plan.write(job.folder / PLAN_FILE)
    write_reference(job.but(cell=cell), plan.steps[0].batch)
    replayed = Replayed(
        cell=cell,
        results=list(results.values()),
        notes=list(_notes(job.cell, cell, held, plan.steps[0].batch)),
    )
    replayed.write(job.folder / "replayed.json")


def _plan_step(ranks: Sequence[RecordedStep], padding_ids: tuple[int, ...]) -> StepPlan:
    first = ranks[0]
    return StepPlan(
        batch=Batch(rows=[row for each in ranks for row in each.rows]),
        rate=max((group.recipe.lr for group in first.groups), default=0.0),
        clip=NO_CLIP if first.clip is None else first.clip,
        groups=first.groups,
        kept=[each.kept for each in ranks if each.kept is not None],
        obstacle=first.obstacle,
        needs_masters=first.needs_masters,
        padding_ids=padding_ids,
        forward_doubts=list(dict.fromkeys(doubt for each in ranks for doubt in each.forward_doubts)),
        training_doubts=list(dict.fromkeys(doubt for each in ranks for doubt in each.training_doubts)),
    )


def _unmeasurable(
    cell: Cell, held: HeldModel, steps: Sequence[Sequence[RecordedStep]]
) -> Iterator[CheckResult]:
    specs = [CHECK_SPECS[check] for check in cell.runnable]

    def each(checks: list[Check], status: Status, reason: str) -> list[CheckResult]:
        return unmeasured([check for check in checks if check in cell.runnable], status, reason)

    if len(steps) < cell.num_steps:
        late = [spec.name for spec in specs if spec.records.keys() & {EVERY_STEP, TRAINED}]
        reason = f"the script exited early, after step {len(steps)}; give it more data, or lower steps="
        yield from each(late, Status.ERROR, reason)
    if obstacle := steps[0][0].loss_obstacle:
        training = [spec.name for spec in specs if spec.judges_training]
        yield from each(training, Status.UNSUPPORTED, f"the truth cannot follow {obstacle}")
    if not all(rank.has_logits for rank in steps[0]):
        yield from each(["logits"], Status.UNSUPPORTED, "the script's loss is fused, and makes no logits")
    if held.zero_stage == 3 and not cell.layout.zero:
        copies = [spec.name for spec in specs if spec.needs_replicas]
        yield from each(
            copies, Status.UNSUPPORTED, "the script shards every weight, so nothing is replicated"
        )


def _with_training(cell: Cell, plan: Plan, first: Sequence[RecordedStep]) -> Cell:
    recipe = first[0].groups[0].recipe if first[0].groups else cell.recipe
    clip = plan.steps[0].clip
    recipe = recipe.but(rates=tuple(step.rate for step in plan.steps), clip=0.0 if clip >= NO_CLIP else clip)
    objective, coefficient = cell.objective, max(rank.balancing_coefficient for rank in first)
    if coefficient and cell.backend.balancing_loss != "none" and cell.model.traits.routers:
        definition = cell.backend.balancing_loss or "pooled"
        objective = objective.but(balancing_loss=definition, balancing_coefficient=coefficient)
    return cell.but(recipe=recipe, objective=objective)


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


def _notes(planned: Cell, cell: Cell, held: HeldModel, batch: Batch) -> Iterator[str]:
    name, layout, parameters = cell.backend.name, cell.layout, cell.model.traits.parameters
    yield "A script brings its own data, so the cell's input does not apply to it."
    if batch.num_tokens < MIN_TOKENS:
        yield f"A step of {name} has fewer than {MIN_TOKENS} tokens, so its ratios are noisier than usual."
    if held.zero_stage and not layout.zero and layout.dp > 1:
        yield f"At {layout.name}, {name} really runs {layout.but(zero=held.zero_stage).name}."
    frozen = [each for each in parameters.parameters if not parameters[each].trains]
    if frozen and not (held.adapter or cell.backend.frozen):
        yield f"{name} freezes {len(frozen)} of the parameters, starting with {frozen[0]}."
    if planned.autocasts and not held.autocasts:
        yield f"Not witnessed on {name}: autocast, because the script's forward pass runs without it."
