"""SGLang falls back to plain torch on a CPU, but imports its package of kernels all the same."""

import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from runners.base.imports import after_import

_KERNELS = "sgl_kernel"
_BLOCK = 1024


def prepare() -> None:
    sys.meta_path.append(_AbsentKernels())  # last, so that a real one is found first

    @after_import("sglang.kernels.ops.sampling.murmur_hash")
    def hash_as_on_gpus(hashing: Any) -> None:
        """Seeded sampling needs it, and its Triton kernel runs in the interpreter."""
        import torch

        def murmur_hash32(seeds: Any, positions: Any, columns: Any) -> Any:
            hashed = torch.empty((len(seeds), len(columns)), dtype=torch.uint32)
            kernel = hashing.murmur_hash32_kernel[len(seeds), -(-len(columns) // _BLOCK)]
            kernel(seeds, positions, columns, hashed, *hashed.shape, BLOCK_SIZE=_BLOCK)
            return hashed

        hashing.murmur_hash32 = murmur_hash32

    @after_import("sglang.srt.mem_cache.pool_host.common")
    def pin_no_memory(host_memory: Any) -> None:
        host_memory._cuda_host_register = lambda *_: None  # as it would for the routing that it reports

    @after_import("sglang.srt.lora.layers")
    def pin_no_tensors(_layers: Any) -> None:
        import torch

        from runners.backends.hooks.cuda_on_cpu import with_cpu_keyword

        torch.Tensor.pin_memory = torch.Tensor.clone
        for name in ("tensor", "zeros", "empty"):
            setattr(torch, name, with_cpu_keyword(getattr(torch, name)))


class _Absent(type):
    """Any member of the package. It can be imported, annotated with and subclassed, but not called."""

    def __getattr__(cls, name: str) -> "_Absent":
        return _member(cls.__name__, name)

    def __call__(cls, *_arguments: Any, **_options: Any) -> NoReturn:
        raise NotImplementedError(f"{cls.__name__} is a compiled kernel, for which a CPU has no stand-in")


def _member(owner: str, name: str) -> _Absent:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(f"{owner}.{name}", (), {})


class _AbsentKernels(Loader):
    def find_spec(self, name: str, _path: object = None, _target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == _KERNELS else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: _member(module.__name__, name)
