"""What the hooks around a script share in one rank: its job, its folders, and what they find out."""

import os
from pathlib import Path
from typing import Any

from runners.backends.script.hosting.outputs import Outputs
from runners.backends.script.hosting.view import View
from runners.confinement import process
from runners.declared.runs import SURVEY
from runners.errors import UsageError
from runners.jobs.specs import ScriptJob
from runners.jobs.survey import SURVEY_FILE, Survey
from runners.notes import not_tested


class Host:
    model_folder: Path  # `{model}`, once it is made

    def __init__(self, job: ScriptJob) -> None:
        script, confinement = job.cell.backend.script, process.current()
        assert script and confinement
        self.job, self.script = job, script
        self.rank = int(os.environ["RANK"])
        self.num_ranks = job.cell.layout.num_ranks
        self.is_on_cpu = job.device == "cpu"
        self.fit = job.cell.backend.fit  # if there is none, its settings stay as they are
        self.asks_for_fp32 = bool(self.fit) and job.cell.dtype.num_bytes == 4
        self.view = View(script, job.scratch, is_enforced=confinement.refusal is not None)
        self.outputs = Outputs(self.view, confinement)
        self.survey = Survey()
        self.notes: list[str] = []
        self.splits: dict[str, int] = {}  # the parts of the layout that an engine was seen to set up
        self.program_file: Path | None = None  # of the Python program that is running
        self.starts_from_scratch = False  # it asked for a checkpoint's config, and not for its weights

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def stand_in(self, original: str, replacement: str) -> None:
        """Tells the report that maths was replaced."""
        self.note(not_tested(f"{original} cannot run on a CPU, and was not tested: {replacement} stood in."))

    def record(self, **findings: Any) -> None:
        self.survey = self.survey.but(**findings)
        if self.job.run == SURVEY and not self.rank:
            self.survey.write(self.job.folder / SURVEY_FILE)

    def see_asked(self, **sizes: int) -> None:
        """Takes fields of `AskedRanks`. A size may be seen again after it was cut, so the largest counts."""
        asked = self.survey.asked
        largest = {name: max(size, getattr(asked, name)) for name, size in sizes.items()}
        self.record(asked=asked.but(**largest))

    def require_ranks(self, num_ranks: int) -> None:
        """For a number of ranks that the script's own code has fixed."""
        if num_ranks != self.num_ranks:
            self.record(asked=self.survey.asked.but(fixed=num_ranks))
            layout = self.job.cell.layout.name
            raise UsageError(f"the script runs on {num_ranks} ranks, and {layout} has {self.num_ranks}")
