"""The job of one rank of a script: set the hooks, run it, and stop it after the cell's steps."""

import importlib.util
import linecache
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from runners.backends.hooks.call_watch import CallWatch
from runners.backends.hooks.patches import add_plugin_paths, apply_patches
from runners.backends.hooks.triton.interpreter import prepare_interpreter
from runners.backends.hooks.triton.launches import interpreted
from runners.backends.rank.job import join_ranks, take_device
from runners.backends.script.hosting.as_on_gpus import treat_cpus_as_gpus
from runners.backends.script.hosting.autocast import autocast_losses_as_cuda_does
from runners.backends.script.hosting.devices import join_when_asked, treat_cpus_as_devices
from runners.backends.script.hosting.flash_attention import stand_in_for_flash_attention
from runners.backends.script.hosting.host import Host
from runners.backends.script.hosting.offline import keep_to_this_machine
from runners.backends.script.hosting.trainer_end import TrainerEnd
from runners.backends.script.hosting.variables import is_for_lack_of_them
from runners.backends.script.launch import Launch
from runners.backends.script.megatron.watch import watch_megatron
from runners.backends.script.models.own_head import only_carries_gradient
from runners.backends.script.recording.recorder import Recorder
from runners.backends.script.recording.surveying import SurveyRecorder
from runners.backends.script.recording.with_dropout.masks import MaskRecorder, on_recomputation
from runners.backends.script.recording.with_dropout.resuming import ResumeRecorder
from runners.backends.script.steps.torch_steps import TorchSteps
from runners.backends.script.wrapping import RaisedInHook, around, ours
from runners.base.records import write_atomically
from runners.base.schema import as_list
from runners.confinement import journal
from runners.declared.runs import DROPOUT, RELOAD, SURVEY, UNBROKEN
from runners.errors import UsageError, summarize
from runners.jobs.marks import Mark
from runners.jobs.outputs import RankReport, progress_file, report_file
from runners.jobs.specs import ScriptJob
from runners.launch.gpu.tf32 import uses_tf32
from runners.models.checkpoint.model_folder import likely_padding, make_model_folder
from runners.models.hf.config import asks_for_noise
from runners.notes import not_tested
from runners.recipe import CannotFollow
from runners.trace.records import trace_file

_RECORDERS = {UNBROKEN: ResumeRecorder, RELOAD: ResumeRecorder, DROPOUT: MaskRecorder, SURVEY: SurveyRecorder}


class _Enough(BaseException):
    """Unwinds the script. It is no `Exception`, so that the script's own handlers let it through."""


def run(job: ScriptJob) -> None:
    _ScriptRank(job).run()


class _ScriptRank:
    def __init__(self, job: ScriptJob) -> None:
        self.job, self.cell = job, job.cell
        take_device(job)
        prepare_interpreter()
        self.host = Host(job)
        self.rank = self.host.rank
        self.launch = Launch(self.host)  # before the patches, which may import a framework
        add_plugin_paths(self.cell.backend)
        apply_patches(self.cell.backend.patches.before_build)
        self.recorder = _RECORDERS.get(job.run, Recorder)(self.host, self._after_step)
        self.trace = self.recorder.trace
        self.calls = CallWatch(self.cell.backend.must_call)
        self.trainer_end = TrainerEnd(self._after_step) if job.run == UNBROKEN else None
        self.is_stopped = False
        self.config_has_noise = self.cell.model.miniature and asks_for_noise(self.cell.model)

    def run(self) -> None:
        self._set_hooks()
        model = make_model_folder(self.cell.model, self.job.weights, self.job.folder / f"given{self.rank}")
        self.trace.update(padding_ids=likely_padding(self.cell.model, model))
        self.host.model_folder = model
        self._note_progress()
        self.calls.start()
        try:
            self._run_to_end()
        except _Enough:
            return
        except RaisedInHook as raised:
            self._end_for(raised.error)
        except (Exception, SystemExit) as error:
            if self.is_stopped:  # it failed while it was being unwound
                return
            if self.recorder.is_done:
                traceback.print_exc()
                Mark.FAILED_AFTER_TRAINING.leave_in(self.job.folder)
                return
            if isinstance(error, UsageError):
                raise
            if not self.trace.record.steps or is_for_lack_of_them(error):
                Mark.MAY_NEED_TORCHRUN.leave_in(self.job.folder)
            if self.host.is_on_cpu and _is_for_lack_of_cuda(error):
                Mark.MAY_NEED_CUDA.leave_in(self.job.folder)
            traceback.print_exc()
            raise UsageError(f"the script {_describe_end(error)} {self._progress()}") from None
        if not (self.trace.record.steps or self.trace.record.obstacle):
            if not self.recorder.watch.has_model:  # it may have started ranks of its own
                Mark.MAY_NEED_TORCHRUN.leave_in(self.job.folder)
            raise UsageError(self._why_no_step())
        self._report()

    def _run_to_end(self) -> None:
        try:
            self.launch.run(self.recorder.watch)
        except SystemExit as end:
            if end.code:
                raise
        finally:
            self.host.record(imported=tuple(name for name in list(sys.modules) if "." not in name))
        self.recorder.close_step()

    def _end_for(self, error: Exception) -> None:
        """`error` is from one of our hooks."""
        if isinstance(error, UsageError):
            raise error from None
        if not isinstance(error, CannotFollow):
            traceback.print_exc()
            what = f"matrix's own hook raised {summarize(error)[:400].rstrip('.')}, {self._progress()}"
            raise UsageError(f"{what}. That is a fault of matrix, and says nothing of the script") from None
        self.trace.update(obstacle=str(error))

    def _set_hooks(self) -> None:
        recorder, steps = self.recorder, TorchSteps(self.recorder, self.cell.recipe.clip_factor)
        join_when_asked(self._join)
        keep_to_this_machine()
        if self.job.device == "cpu":
            treat_cpus_as_devices()
            stand_in_for_flash_attention(self.host)
        if self.job.redirects_cuda or (self.host.is_on_cpu and self.host.fit):  # it was written for GPUs
            autocast_losses_as_cuda_does()
        if self.job.redirects_cuda:
            treat_cpus_as_gpus(self.host.num_ranks)
            self.host.note(not_tested(f"{self.cell.backend.name} calls CUDA by name, and was given the CPU."))
        if importlib.util.find_spec("deepspeed"):
            from runners.backends.deepspeed.internals import allow_cpu
            from runners.backends.script.steps.deepspeed_steps import watch_deepspeed

            allow_cpu(self.job.device)
            watch_deepspeed(recorder, steps)
        on_recomputation(self._see_recomputation)
        self.objections = watch_megatron(self.job, recorder, steps)
        depth = [0]  # reentrant checkpointing runs backward passes within a backward pass

        @ours
        def before_backward(tensors: Any, gradients: Any) -> None:
            steps.see_backward()
            tensors = as_list(tensors)
            factors = [None] * len(tensors) if gradients is None else as_list(gradients)
            if not only_carries_gradient(recorder.watch.passes):
                recorder.loss.add(tensors, factors)
            self._note_progress()

        @ours
        def after_backward() -> None:
            if recorder.watch.passes:
                steps.see_gradients(recorder.watch.passes[-1].model.parameters())

        @around("backward", torch.autograd)
        def watch_backward(
            original: Callable[..., None], tensors: Any, grad_tensors: Any = None, *rest: Any, **more: Any
        ) -> None:
            is_real = not any(
                getattr(one, "is_meta", False) for one in as_list(tensors)
            )  # else it counts FLOPs
            is_watched = is_real and not depth[0] and recorder.watch.is_reached_by(as_list(tensors))
            if is_watched:
                before_backward(tensors, grad_tensors)
            depth[0] += 1
            try:
                original(tensors, grad_tensors, *rest, **more)
            finally:
                depth[0] -= 1
            if is_watched:
                after_backward()

        # The hooks need breaks in the graph.
        @around("compile", torch)
        def allow_graph_breaks(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            return original(*arguments, **{**options, "fullgraph": False})

    def _join(self, init_process_group: Callable[..., None], asked: str) -> None:
        ours(self.host.require_ranks)(int(os.environ["WORLD_SIZE"]))  # it may have started its own peers
        self.launch.programs.share()
        join_ranks(self.job, init_process_group, asked)

    def _see_recomputation(self) -> None:
        if self.recorder.watch.had_noise or self.config_has_noise:
            Mark.RECOMPUTES_DROPOUT.leave_in(self.job.folder)

    def _after_step(self) -> None:
        self._note_progress()
        self.launch.programs.share()  # a script that joins no group must still run on each rank
        if not self.recorder.is_done:
            return
        self._report()
        if self.trainer_end and self.trainer_end.begin():
            return
        self.is_stopped = True
        # A rank that left early would break the transfers that its peers still have open.
        traces = [trace_file(self.job.folder, rank) for rank in range(self.cell.layout.num_ranks)]
        while not all(map(Path.exists, traces)):
            time.sleep(0.02)
        raise _Enough

    def _progress(self) -> str:
        recorder = self.recorder
        if num_steps := len(self.trace.record.steps):
            return f"after step {num_steps}"
        if recorder.watch.passes:
            return "in its first step"
        return "before its first forward pass" if recorder.watch.has_model else "before it built a model"

    def _note_progress(self) -> None:
        write_atomically(progress_file(self.job.folder, self.rank), self._progress())

    def _why_no_step(self) -> str:
        watch = self.recorder.watch
        if not watch.has_model and self.job.run == SURVEY and self.cell.model.is_own:
            return "the command ended, and trained no language model: it loaded no checkpoint and called none"
        if not watch.has_model:
            others = f", only {watch.other_models[-1]}" if watch.other_models else ""
            return f"the script ended and built no model that matrix knows{others}. {watch.wanted}"
        if not watch.passes:
            return "the script exited early: it built the model, and ran no training pass"
        if not any(forward.is_trained for forward in watch.passes):
            return f"the script never steps: it ran {len(watch.passes)} forward passes, and no backward pass"
        return f"the script never steps: it ended after {len(watch.passes)} passes with no optimizer step"

    def _report(self) -> None:
        recorder, name = self.recorder, self.cell.backend.name
        notes = [*self.host.notes, *self.launch.settings.notes]
        if recorder.watch.had_noise:
            notes.append(f"Dropout was turned off in {name}, as it is in the truth.")
        if recorder.num_idle_passes:
            idle = f"No backward pass reached some forward passes of {name}, so they were not replayed."
            notes.append(not_tested(idle))
        if recorder.watch.critics:
            notes.append(not_tested(f"{name} trains a second model, such as a critic, which was not judged."))
        notes += journal.notes(self.job.folder, name)
        details = recorder.model.details if recorder.model else {}
        if held := self.trace.record.model:
            details["zero_stage"] = str(held.zero_stage)
        report = RankReport(
            engine=details,
            called=tuple(self.calls.called),
            notes=tuple(notes),
            objections=self.objections,
            interpreted=interpreted(),
            tf32=uses_tf32(self.job.device),
        )
        report.write(report_file(self.job.folder, self.rank))
        self.trace.save_record()


def _describe_end(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        code = f"code {error.code}" if isinstance(error.code, int) else repr(error.code)
        return f"exited early with {code}"
    return f"raised {summarize(error)[:400].rstrip('.')},"


def _is_for_lack_of_cuda(error: BaseException) -> bool:
    *_, (last, line) = traceback.walk_tb(error.__traceback__)
    where = last.f_code.co_filename, linecache.getline(last.f_code.co_filename, line)
    return bool(re.search("cuda|nvidia|gpu", " ".join([str(error), *where]), re.IGNORECASE))
