"""Lets ranks that share a GPU talk: every message is copied to the host, and gloo carries it from there.

NCCL refuses two ranks on one GPU, and gloo takes CUDA tensors for some operations only. Every call to
torch.distributed, whether from Python, DDP or a DTensor, ends in one of torch's `c10d` operators, so the
copies are made there and the engines stay as they are.
"""

import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_leaves, tree_map_only

# If the backend is named plain "gloo", DeepSpeed's `stage_on_cpu` copies CUDA tensors to the host itself,
# which it never does under NCCL. In 0.20.3 that loses the gradients of ZeRO stage 3.
STAGED_BACKEND = "cpu:gloo,cuda:gloo"
# torch keeps only the C++ object behind a Python subclass of `Work`. This set keeps the Python object, and
# with it the overridden `wait`, alive until the receive has finished.
_pending: set[dist.Work] = set()


@functools.cache  # also keeps the Library alive; torch drops its kernels once it is collected
def stage_through_host() -> torch.library.Library:
    """Reroutes the `c10d` operators for every process group of this process, so all must use gloo."""
    library = torch.library.Library("c10d", "IMPL")
    for name, operator in message_operators().items():
        # The dispatch key BackendSelect comes just before the kernel of any device, so CPU tensors take the
        # same path as CUDA tensors.
        library.impl(name, functools.partial(_stage, name, operator), "BackendSelect")
    return library


def message_operators() -> dict[str, Any]:
    """The `c10d` operators that return a `Work`. Each writes only to its first argument.

    They are looked up, since releases of torch add more. No public function lists a namespace.
    """
    every = torch._C._dispatch_get_all_op_names()
    names = [name.removeprefix("c10d::") for name in every if name.startswith("c10d::")]
    operators = {name: getattr(torch.ops.c10d, name).default for name in names}
    return {name: op for name, op in operators.items() if "c10d.Work" in str(op._schema).partition("->")[2]}


class _Transfer:
    """An operation that gloo has started on copies of its tensors."""

    def __init__(self, operator: Any, arguments: tuple[Any, ...]) -> None:
        staged = tree_map_only(Tensor, _to_host, arguments)
        returned = operator.redispatch(DispatchKeySet(DispatchKey.CPU), *staged)
        self.returns_tensors = isinstance(returned, tuple)
        self.work = dist.Work.unbox(returned[-1] if self.returns_tensors else returned)
        self.outputs = tree_leaves(arguments[0])
        self._staged_outputs = tree_leaves(staged[0])

    def copy_back(self) -> None:
        for output, staged in zip(self.outputs, self._staged_outputs, strict=True):
            # Writing through `data` leaves autograd's version counter unchanged, as a real collective does.
            output.data.copy_(staged)


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _stage(name: str, operator: Any, *arguments: Any) -> Any:
    transfer = _Transfer(operator, arguments)
    if name == "send":
        work = transfer.work
    elif name.startswith("recv_"):
        work = _PendingReceive(transfer)
    else:
        work = _collect(transfer)
    return (arguments[0], work.boxed()) if transfer.returns_tensors else work.boxed()


def _collect(transfer: _Transfer) -> dist.Work:
    """Finishes the collective before it returns.

    Under NCCL an engine may rely on the order of a CUDA stream and never call `wait`, so the result cannot be
    copied back later.
    """
    transfer.work.wait()
    transfer.copy_back()
    done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    done.set_result(transfer.outputs)
    return _create_work_from_future(done)


class _PendingReceive(dist.Work):
    """A receive that finishes only at `wait`, since two ranks may both receive before either sends."""

    def __init__(self, transfer: _Transfer) -> None:
        super().__init__()
        self._transfer = transfer
        _pending.add(self)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self in _pending:
            self._transfer.work.wait(timeout)
            self._transfer.copy_back()
            _pending.remove(self)
        return True

    def _source_rank(self) -> int:
        return self._transfer.work._source_rank()
