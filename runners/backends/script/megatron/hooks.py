"""Everything that is put around megatron-core in a script's process."""

from collections.abc import Callable
from typing import Any

from megatron.core.pipeline_parallel import schedules
from torch import Tensor

from runners.backends.megatron import internals
from runners.backends.megatron.cpu import redirect_cuda_to_cpu
from runners.backends.script.hosting.as_on_gpus import treat_cpus_as_gpus
from runners.backends.script.megatron.calls import MegatronAdapter
from runners.backends.script.megatron.origin import Origin
from runners.backends.script.megatron.steps import watch_optimizers
from runners.backends.script.recording.recorder import Recorder
from runners.backends.script.steps.torch_steps import TorchSteps
from runners.backends.script.wrapping import around, ours
from runners.jobs.specs import ScriptJob


def hook_megatron(
    job: ScriptJob, recorder: Recorder, origin: Origin, torch_steps: TorchSteps, objections: dict[str, str]
) -> None:
    if job.device == "cpu":
        _treat_cpus_as_gpus(job.cell.layout.num_ranks)
    MegatronAdapter(recorder.host, recorder.watch, origin, objections)
    watch_optimizers(recorder, torch_steps)
    _watch_freed_losses(recorder)


def _treat_cpus_as_gpus(num_ranks: int) -> None:
    redirect_cuda_to_cpu()
    internals.define_missing_router_gemm()
    internals.recompute_norms_without_fp8()
    treat_cpus_as_gpus(num_ranks)


def _watch_freed_losses(recorder: Recorder) -> None:
    """With `deallocate_pipeline_outputs`, a loss loses its value, and its backward pass goes past torch's."""

    @around("deallocate_output_tensor", schedules)
    def keep_value(original: Callable[..., None], output: Any, *rest: Any, **more: Any) -> None:
        value = output.item() if isinstance(output, Tensor) and output.numel() == 1 else None
        original(output, *rest, **more)
        if value is not None:
            output.data.fill_(value)  # where Megatron leaves uninitialised memory

    @around("custom_backward", schedules)
    def see_loss(original: Callable[..., None], output: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            ours(recorder.loss.add)([output], [None])
        original(output, gradient)
