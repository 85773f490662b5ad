"""Runs a command to its first update, to read its layout, its dtype and the size of its step."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import parallel

from runners.backends.script.fitting.checkpoints import ASKED
from runners.backends.script.hosting.host import Host
from runners.backends.script.passes.context import CONTEXT_DIMENSION
from runners.backends.script.passes.watch import Pass
from runners.backends.script.recording.recorder import Recorder
from runners.backends.script.steps.stepping import Stepper
from runners.backends.script.wrapping import RaisedInHook, around, ours
from runners.base.imports import after_import
from runners.declared.phases import FIRST_STEP
from runners.layout import Layout
from runners.models.batch import IGNORED
from runners.observe.pieces import Kind
from runners.observe.product_counts import Work, work_file
from runners.recipe import CannotFollow

_MESH_DIMENSIONS = {"tp": "tp", "tensor_parallel": "tp", "pp": "pp", "ep": "ep"}


class SurveyRecorder(Recorder):
    def __init__(self, host: Host, on_step: Callable[[], None]) -> None:
        super().__init__(host, on_step)
        _watch_splits(host)

    def _before_pass(self, num_positions: int) -> Collection[Kind]:
        super()._before_pass(num_positions)
        layout, claimed = self._layout(), self._cell.layout
        self.host.record(layout=layout)
        if (layout.dp, layout.pp, layout.cp) != (claimed.dp, claimed.pp, claimed.cp):
            raise CannotFollow("a run whose layout is to be found first")
        return ()

    def _require_room(self, num_tokens: int) -> None:
        if num_tokens > min(self._most_tokens, self._job.most_tokens or num_tokens):
            self.host.record(is_too_large=True)
        super()._require_room(num_tokens)
        if self.host.survey.is_too_large:
            raise CannotFollow("a run whose step is to be cut first")

    @ours
    def before_update(self, stepper: Stepper) -> bool:
        if not (passes := self._passes_to_judge(stepper)):
            return False
        assert self.model
        host, layout = self.host, self._layout()
        held = self.model.describe(stepper, passes[0].autocasts)
        work = Work.read(work_file(self._job.folder, FIRST_STEP, host.rank))
        counts = Counter(work.multiplications or work.like_head)
        # Autocast leaves some products in fp32, which may be most of a miniature's.
        if held.autocasts and len(counts) > 1:
            del counts["float32"]
        host.record(
            layout=layout.but(zero=held.zero_stage if layout.dp > 1 else 0),
            dtype=next((name for name, _ in counts.most_common()), "float32"),
            checkpoint=vars(passes[0].model).get(ASKED) or host.survey.checkpoint,
            num_passes=len(passes),
            has_unlabelled_row=any(map(_has_unlabelled_row, passes)),
        )
        raise RaisedInHook(CannotFollow("a run that is only surveyed"))

    def _layout(self) -> Layout:
        splits = Layout.model_validate(self.host.splits)
        return splits.but(dp=max(1, self.host.num_ranks // splits.num_ranks))


def _has_unlabelled_row(forward: Pass) -> bool:
    return forward.has_head and not (forward.targets != IGNORED).any(-1).all()


def _watch_splits(host: Host) -> None:
    """An engine with no DeviceMesh puts its sizes in `host.splits` itself."""

    @around("__init__", DeviceMesh)
    def see_mesh(original: Callable[..., None], mesh: DeviceMesh, *rest: Any, **more: Any) -> None:
        original(mesh, *rest, **more)
        for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False):
            if part := "cp" if CONTEXT_DIMENSION.fullmatch(name) else _MESH_DIMENSIONS.get(name):
                host.splits[part] = max(size, host.splits.get(part, 1))

    @around("parallelize_module", parallel)
    def see_tp(
        original: Callable[..., Any], module: Any, device_mesh: Any = None, *rest: Any, **more: Any
    ) -> Any:
        if device_mesh is not None and set(device_mesh.mesh_dim_names or ()).isdisjoint(("cp", "ep")):
            host.splits.setdefault("tp", device_mesh.size())
        return original(module, device_mesh, *rest, **more)

    @after_import("torch.distributed.pipelining.stage")
    def hook_stages(stage: Any) -> None:
        @around("__init__", stage._PipelineStageBase)
        def see_pp(original: Callable[..., None], made: Any, *rest: Any, **more: Any) -> None:
            original(made, *rest, **more)
            host.splits |= {"pp": made.group_size, "vp": made.num_stages // made.group_size}
