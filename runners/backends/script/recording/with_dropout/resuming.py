"""Records the two runs that `reload` compares: the one that saves, and the one that resumes."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from runners.backends.script.hosting.host import Host
from runners.backends.script.passes.watch import local
from runners.backends.script.recording.recorder import Recorder
from runners.backends.script.recording.with_dropout.checksums import by_name, checksum, dropouts_generator
from runners.backends.script.steps.stepping import Stepper
from runners.backends.script.wrapping import around, ours
from runners.declared.runs import INTERRUPTED, UNBROKEN
from runners.observe.pieces import Kind
from runners.recipe import STEPS_AFTER_RELOAD
from runners.trace.resume_record import ResumeRecord, StartOfStep, resume_file, saved_models


class ResumeRecorder(Recorder):
    def __init__(self, host: Host, on_step: Callable[[], None]) -> None:
        super().__init__(host, on_step)
        self._random_states: dict[int, int] = {}  # before each pass of this step, by its number
        self._starts: dict[int, StartOfStep] = {}  # by the number of the step
        self._pending_saves: list[Any] = []

        @around("async_save", dcp, dcp.state_dict_saver)
        def keep_future(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            response = original(*arguments, **options)
            self._pending_saves.append(getattr(response, "upload_completion", response))
            return response

    def _before_pass(self, num_positions: int) -> Collection[Kind]:
        kinds = super()._before_pass(num_positions)
        if not self.watch.passes:
            self._random_states.clear()
            self._starts.pop(len(self.trace.record.steps), None)  # that of a step which was skipped
        state = dropouts_generator(self._job.device).get_state()
        self._random_states.setdefault(len(self.watch.passes), checksum(state))
        return kinds

    @ours
    def before_update(self, stepper: Stepper) -> bool:
        if not super().before_update(stepper):
            return False
        assert self.model
        number = len(self.trace.record.steps)
        start = self._starts.get(number) or self._begin(number, stepper)
        optimizers = {id(owner): owner for owner, *_ in stepper.groups(list(self.model.parameters.values()))}
        # A script may have several optimizers, which step one after the other.
        sizes = _sizes_of_state(optimizers.values())
        sizes = {key: size + start.moments.get(key, 0.0) for key, size in sizes.items()}
        self._starts[number] = start.but(moments=start.moments | sizes)
        record = ResumeRecord(steps=tuple(self._starts.values()))
        record.write(resume_file(self._job.folder, self.trace.rank))
        return True

    def _begin(self, number: int, stepper: Stepper) -> StartOfStep:
        assert self.model
        job, is_first_rank = self._job, not self.trace.rank
        if job.run == UNBROKEN and number == job.cell.steps - STEPS_AFTER_RELOAD:
            self._copy_folder()
        # As dropout would. Without it, a model that has none could not show a lost random state.
        torch.rand((), device=job.device)
        first_trained = next(index for index, one in enumerate(self.watch.passes) if one.is_trained)
        return StartOfStep(
            random_state=self._random_states[first_trained],
            weights=by_name(self.model.weights(stepper)),
            masters=by_name(self.model.masters(stepper)),
            saved=saved_models(job.scratch) if is_first_rank else {},
        )

    def _copy_folder(self) -> None:
        """Keeps the folder as a crash would leave it now, since later saves may replace this checkpoint."""
        job, copy = self._job, self._job.folder / INTERRUPTED
        for future in self._pending_saves:
            future.result()
        arrived = [job.folder / f"arrived{rank}" for rank in range(job.cell.layout.num_ranks)]
        arrived[self.trace.rank].touch()
        while not copy.exists():
            if not self.trace.rank and all(mark.exists() for mark in arrived):
                draft = copy.with_suffix(".draft")
                _copy_tree(job.scratch, draft)
                draft.rename(copy)
            else:
                time.sleep(0.005)

    def _record_end(self, *_: Any) -> None:
        """Nothing, since it would merge an adapter that the script has yet to save."""


def _copy_tree(source: Path, target: Path) -> None:
    """shutil would set each link's times, which the guard cannot tell from a change to the user's file."""

    def links(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name).is_symlink()]

    shutil.copytree(source, target, ignore=links)
    for link in filter(Path.is_symlink, source.rglob("*")):
        (target / link.relative_to(source)).symlink_to(link.readlink())


def _sizes_of_state(optimizers: Iterable[Any]) -> dict[str, float]:
    """The sum of magnitudes of each kind of tensor, and the largest of each kind of number."""
    sizes: dict[str, float] = defaultdict(float)
    states = (state for optimizer in optimizers for state in getattr(optimizer, "state", {}).values())
    for state in states:
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, Tensor) and value.ndim:
                sizes[str(key)] += local(value).double().abs().sum().item()
            elif isinstance(value, Tensor | int | float):
                number = float(local(value) if isinstance(value, Tensor) else value)
                sizes[str(key)] = max(sizes[str(key)], abs(number))
    return sizes
