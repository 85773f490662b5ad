"""What a script does that the truth cannot follow. Each makes some of its verdicts `unjudged`."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from runners.declared.check_specs import CHECK_SPECS
from runners.judge.evidence import Evidence
from runners.judge.scripts.script_loss import describe_unknown
from runners.judge.training.losses import is_unseen_and_unexplained
from runners.result import CheckResult, Status

_OF_TRAINING = {name for name, spec in CHECK_SPECS.items() if spec.judges_training}
_OF_ROWS = {name for name, spec in CHECK_SPECS.items() if spec.depends_on_rows}


@dataclass(frozen=True)
class BlindSpot:
    reason: str
    checks: Collection[str]
    replaces: Collection[Status]

    def apply(self, result: CheckResult) -> CheckResult:
        if result.check in self.checks and result.status in self.replaces:
            return CheckResult(check=result.check, status=Status.UNJUDGED, reason=self.reason)
        return result


def blind_spots(evidence: Evidence) -> Iterator[BlindSpot]:
    yield from _unknown_loss(evidence)
    yield from _unseen_pictures(evidence)
    yield from _critic(evidence)


def _unknown_loss(evidence: Evidence) -> Iterator[BlindSpot]:
    """A wrong loss and an unusual one look alike. A fault behind the logits still fails."""
    if evidence.job.unknown_loss:
        reason = describe_unknown(evidence.job.unknown_loss)
        yield BlindSpot(reason, _OF_TRAINING, {Status.PASS, Status.UNJUDGED})
    elif is_unseen_and_unexplained(evidence):
        reason = (
            "the script's loss is not the truth's mean cross entropy, and it makes no logits that would show "
            "why. If it is another loss, give the backend file `objective: recorded`, or a function as its "
            "`objective`"
        )
        yield BlindSpot(reason, _OF_TRAINING, {Status.FAIL})


def _unseen_pictures(evidence: Evidence) -> Iterator[BlindSpot]:
    """A pass on text alone says nothing of the tower, which a cell that names pictures asks about."""
    is_asked = evidence.cell.input.pictures and evidence.traits.vision and evidence.trace.chose_its_tokens
    if is_asked and not any(document.pictures for document in evidence.batch.documents):
        reason = "the script's first step has no picture; give it some, or choose an input with none"
        yield BlindSpot(reason, _OF_ROWS, {Status.PASS})


def _critic(evidence: Evidence) -> Iterator[BlindSpot]:
    """The policy's right training does not make the script's right, if that also trains another model."""
    if evidence.trace.trains_critic and not evidence.cell.backend.ignore_critic:
        reason = (
            "the script also trains a second model, such as a critic, which matrix does not judge. To judge "
            "the policy alone, give the backend file `ignore_critic: true`"
        )
        # A verdict that waits for a stronger run would wait in vain.
        waiting = {Status.UNJUDGED} if evidence.stronger_run else set()
        yield BlindSpot(reason, _OF_TRAINING, {Status.PASS, *waiting})
