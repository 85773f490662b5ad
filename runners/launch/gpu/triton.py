"""Keeps Triton's kernels out of the truth, where a fault of theirs would be on both sides."""

from typing import Any

from runners.base.imports import after_import
from runners.jobs.outputs import CannotJudge


def forbid_kernels() -> None:
    """A model's own class may launch one. torch's own stay, as its other operators do."""

    @after_import("triton.runtime.jit")
    def refuse_launches(jit: Any) -> None:
        with_grid = jit.KernelInterface.__getitem__

        def refuse(kernel: Any, grid: Any) -> Any:
            function = kernel
            while hasattr(function, "fn"):  # an autotuner wraps a kernel, which wraps its function
                function = function.fn
            if function.__module__.startswith("torch."):
                return with_grid(kernel, grid)
            raise CannotJudge(
                f"the model's own class launches the Triton kernel {function.__name__}, so the truth would "
                "share that kernel; give the class plain torch in its place"
            )

        jit.KernelInterface.__getitem__ = refuse
