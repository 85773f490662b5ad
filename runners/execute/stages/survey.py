"""The run of a launch command that only finds out what it does."""

from enum import Enum, auto

from runners.base.records import Record
from runners.declared.runs import SURVEY
from runners.execute.attempt import Attempt
from runners.execute.stages import inputs, script
from runners.jobs.outputs import obstacle_in
from runners.jobs.survey import SURVEY_FILE, Survey
from runners.launch.launcher import JobFailed

# The judge's time goes with the logits of a step.
_QUICK_LOGITS, _QUICK_TOKENS = 1 << 26, range(512, 4096)


class Aim(Enum):
    MODEL = auto()  # it ends where the command asks for a checkpoint, or calls a model of its own
    STEP = auto()  # it ends at the first update
    QUICK_STEP = auto()  # the same, unless the step would be slow to judge


class Surveyed(Record):
    survey: Survey
    failure: str = ""  # why it fell short of its aim
    log_tail: str = ""
    had_vision_tower: bool = False


def run(attempt: Attempt, aim: Aim) -> tuple[Survey, JobFailed | str]:
    """Also returns the job's failure, or what the truth cannot follow. That is empty if all went well."""
    attempt.weights = folder = attempt.work / SURVEY
    failure: JobFailed | str = ""
    try:
        if aim is not Aim.MODEL:
            inputs.prepare_weights(attempt)
        most_tokens = _quick_tokens(attempt) if aim is Aim.QUICK_STEP else None
        job = script.main_job(attempt).but(folder=folder, run=SURVEY, most_tokens=most_tokens)
        script.launch(attempt, SURVEY, job)
    except JobFailed as error:
        failure = error
    survey = Survey.read(folder / SURVEY_FILE) if (folder / SURVEY_FILE).exists() else Survey()
    if not (failure or survey.dtype or aim is Aim.MODEL):
        failure = f"the truth cannot follow {obstacle_in(folder)}"
    return survey, failure


def _quick_tokens(attempt: Attempt) -> int:
    cell = attempt.described
    in_all = _QUICK_LOGITS // cell.model.traits.vocab_size
    return min(max(in_all, _QUICK_TOKENS.start), _QUICK_TOKENS.stop) // cell.layout.dp
