"""Finds the sweep for a command, in a few short runs: its model, then its step, then whether fp32 works."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from matrix.checking.files import Draft
from matrix.checking.trial import Trials
from matrix.config.backend.commands import SLOW_IMPORTS
from runners.errors import UsageError
from runners.execute.stages.survey import Aim, Surveyed
from runners.jobs.survey import Survey

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_PRELOADS = SLOW_IMPORTS | {"megatron": "runners.backends.script.megatron.hooks"}
_MAX_TRIES = 5  # of one search. Each try that does not end it has learnt something
# A length is cut last, since that can leave a row with no label, and a short one first, since it is quick.
_CUTS: tuple[dict[str, int], ...] = ({"length": 128}, {"rows": 1, "length": 512}, {"rows": 1})
_EVEN_MICROBATCHES = 4


class CannotCheck(Exception):
    """The command did not get as far as an update."""

    def __init__(self, surveyed: Surveyed) -> None:
        super().__init__(surveyed.failure)
        self.log_lines = [line for line in surveyed.log_tail.splitlines() if line != surveyed.failure]


@dataclass(frozen=True)
class Finding:
    draft: Draft
    asked_ranks: int
    why_no_fp32: str | None = None


@dataclass(frozen=True)
class Surveyor:
    trials: Trials
    say: Callable[[str], None]

    def survey(self, draft: Draft) -> Finding:
        self.say("Starting the command, to find its model and its ranks.")
        draft = self._find_model(draft)
        if draft.has_real_weights and not draft.checkpoint:
            raise UsageError(
                "The command builds a model of its own class, to which matrix cannot give real weights. "
                "Leave out depth= and miniature=false."
            )
        self.say("Running its first step, to read its layout and its dtype.")
        draft, survey = self._find_step(draft)
        assert survey.dtype
        dtype = _DTYPES.get(survey.dtype, "fp32")
        why_no_fp32 = None if dtype == "fp32" else self._why_no_fp32(draft)
        dtypes = tuple(dict.fromkeys((dtype,) if why_no_fp32 else ("fp32", dtype)))
        return Finding(replace(draft, dtypes=dtypes), survey.asked.total, why_no_fp32)

    def _find_model(self, draft: Draft) -> Draft:
        """It starts on one rank, and gets more only if it cannot do without."""
        for _ in range(_MAX_TRIES):
            surveyed = self.trials.run(draft, Aim.MODEL)
            learnt = _with_findings(draft, surveyed.survey)
            if not surveyed.failure:
                return learnt
            if _is_same_run(learnt, draft):
                break
            draft = learnt
        raise CannotCheck(surveyed)

    def _find_step(self, draft: Draft) -> tuple[Draft, Survey]:
        first, surveyed = self._settle(draft, Aim.QUICK_STEP)
        if surveyed.failure and surveyed.had_vision_tower and not surveyed.survey.is_too_large:
            as_text, again = self._settle(replace(draft, is_text_tower=True), Aim.QUICK_STEP)
            if not again.failure or again.survey.is_too_large:
                first, surveyed = as_text, again
        # A script may share its microbatches out among the ranks, or its stages.
        is_uneven = surveyed.survey.num_passes < 2 and not surveyed.survey.is_too_large
        if surveyed.survey.has_fewer_microbatches and is_uneven:
            even = first.fit.but(microbatches=_EVEN_MICROBATCHES)
            first, surveyed = self._settle(replace(first, fit=even), Aim.QUICK_STEP)
        tries = [(first, surveyed)]
        for cuts in _CUTS if surveyed.survey.is_too_large else ():
            tries.append(self._settle(replace(first, fit=first.fit.but(**cuts)), Aim.STEP))
            cut = tries[-1][1]
            if not cut.failure and not ("length" in cuts and cut.survey.has_unlabelled_row):
                break
        draft, surveyed = tries[-1]
        if surveyed.failure:
            raise CannotCheck(surveyed)
        return draft, surveyed.survey

    def _settle(self, draft: Draft, aim: Aim) -> tuple[Draft, Surveyed]:
        """Runs it until it runs as the draft says."""
        for _ in range(_MAX_TRIES):
            surveyed = self.trials.run(draft, aim)
            learnt = _with_findings(draft, surveyed.survey)
            has_stepped = not surveyed.failure and learnt.layout.num_ranks == draft.layout.num_ranks
            if _is_same_run(learnt, draft) or (has_stepped and learnt.checkpoint == draft.checkpoint):
                break
            draft = learnt
        return learnt, surveyed

    def _why_no_fp32(self, draft: Draft) -> str | None:
        self.say("Trying it in fp32, which shows smaller faults.")
        surveyed = self.trials.run(replace(draft, dtypes=("fp32",)), Aim.STEP)
        if surveyed.failure:
            return f"in fp32, {surveyed.failure}"
        if surveyed.survey.dtype != "float32":
            return f"it computes in {surveyed.survey.dtype} whatever its settings say"
        return None if surveyed.survey.layout == draft.layout else "it takes another layout in fp32"


def _with_findings(draft: Draft, survey: Survey) -> Draft:
    command = replace(draft.command, python=survey.python or draft.command.python)
    if survey.python_path:
        command = replace(command, env=command.env | {"PYTHONPATH": survey.python_path})
    # A run that ends early has not seen all sizes, so only a number that the script insists on can be lower.
    layout, fewest = survey.layout or draft.layout, survey.asked.fewest()
    if fewest.num_ranks > layout.num_ranks or (survey.asked.fixed and fewest.num_ranks < layout.num_ranks):
        layout = fewest
    slow = tuple(module for package, module in _PRELOADS.items() if package in survey.imported)
    return replace(
        draft,
        command=command,
        checkpoint=survey.checkpoint or draft.checkpoint,
        layout=layout,
        preload=tuple(dict.fromkeys((*draft.preload, *slow))),
    )


def _is_same_run(one: Draft, other: Draft) -> bool:
    return replace(one, preload=()) == replace(other, preload=())
