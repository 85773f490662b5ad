"""How far a cell's evidence reaches: to which position, and to which step before a NaN."""

from runners.declared.check_specs import CHECK_SPECS
from runners.declared.phases import FORWARD, step_phase
from runners.judge.evidence import Evidence
from runners.models.batch import Batch
from runners.models.rollouts import make_request
from runners.observe import spill
from runners.observe.pieces import Kind


def num_trained_positions(evidence: Evidence) -> int | None:
    return max((_longest(step.batch) for step in evidence.steps[: evidence.cell.num_steps]), default=None)


def num_positions(evidence: Evidence) -> int | None:
    recorded, lengths = evidence.cell.recorded, [num_trained_positions(evidence) or 0]
    if FORWARD in recorded:
        lengths.append(_longest(evidence.forward_batch))
    if any(CHECK_SPECS[check].generates for check in evidence.cell.runnable):
        prompts = make_request(evidence.cell, evidence.batch).prompts
        lengths.append(max(map(len, prompts)) + evidence.cell.new_tokens - 1)
    return max(lengths) or None


def _longest(batch: Batch) -> int:
    return max(len(document.ids) for document in batch.documents)


def has_nan_forward(evidence: Evidence) -> bool:
    """Whether a loss was not finite before any gradient was. An overflow cannot have caused that."""
    if evidence.cell.dtype.loss_scale == 1:
        return False
    for phase in filter(evidence.has, map(step_phase, range(evidence.cell.num_steps))):
        if not _is_finite(evidence, phase, Kind.LOSS):
            return True
        if not (_is_finite(evidence, phase, Kind.GRAD) and _is_finite(evidence, phase, Kind.GRAD_NORM)):
            return False
    return False


def _is_finite(evidence: Evidence, phase: str, kind: Kind) -> bool:
    recording = evidence.ranks(phase)
    pieces = (piece for name in recording.names(kind) for _, piece in recording.pieces(kind, name))
    return all(spill.is_finite(piece.tensor) for piece in pieces)
