"""A sampler's log-probabilities against the truth's and the trainer's, in the figures that RL teams use."""

from collections.abc import Sequence

from reports.grid import cell_name
from runners.result import CellResult

TITLE = "Log-probabilities of the sampled tokens"
COLUMNS = ("cell", "check", "against", "mean abs", "max abs", "mean exp abs", "KL", "other experts")
LEGEND = "Each is of the differences in log p. NeMo-RL looks closer where the mean of exp abs is above 1.05."


def mismatch_rows(results: Sequence[CellResult]) -> list[tuple[str, ...]]:
    return [
        (
            cell_name(result),
            check.check,
            against,
            f"{mismatch.mean_abs:.2g}",
            f"{mismatch.max_abs:.2g}",
            f"{mismatch.mean_exp_abs:.6g}",
            f"{mismatch.kl:.2g}",
            "" if mismatch.other_experts is None else f"{mismatch.other_experts:.2%}",
        )
        for result in results
        for check in result.checks
        for against, mismatch in check.mismatches.items()
    ]
