"""Records the kernels that the interpreter runs, and ends the job at one that it cannot be trusted with.

The interpreter holds bf16 and fp8 as integers. It multiplies their bit patterns, and truncates where a GPU
rounds, so a sound kernel would be blamed.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from runners.jobs.outputs import CannotJudge, Interpreted

_WRONG_DTYPES = {"bfloat16": "bf16", "float8": "fp8"}  # by a part of torch's name
# The builder's methods through which a kernel gets a value of such a dtype that it was not given.
_WRONG_GETTERS = {"get_bf16": "bf16", "get_fp8": "fp8"}
_ONLY_COMPILED = {"create_inline_asm": "inline assembly", "create_extern_elementwise": "external functions"}


class _Seen:
    def __init__(self) -> None:
        self.kernel = ""  # the last one launched
        self.kernels: set[str] = set()
        self.stand_ins: set[str] = set()
        self.refusal: CannotJudge | None = None


_seen = _Seen()


def interpreted() -> Interpreted:
    """What ran on this rank. A refusal is raised again, in case a handler took it and ran something else."""
    if _seen.refusal:
        raise _seen.refusal
    return Interpreted(kernels=tuple(sorted(_seen.kernels)), stand_ins=tuple(sorted(_seen.stand_ins)))


def see_stand_in(function: str) -> None:
    _seen.stand_ins.add(function)


def refuse_missing(what: str, *_arguments: Any) -> NoReturn:
    _refuse(f"Triton's interpreter has no {what}, which the kernel {_seen.kernel} needs; use a GPU")


def refuse_old_release(*_arguments: Any, **_options: Any) -> NoReturn:
    _refuse("this Triton is too old to run a kernel on a CPU; install triton 3.7, or use a GPU")


def _refuse_dtype(dtype: str, *_arguments: Any) -> NoReturn:
    _refuse(
        f"Triton's interpreter computes {dtype} wrongly, and the kernel {_seen.kernel} uses it; "
        "use fp32, fp16 or a GPU"
    )


def _refuse(reason: str) -> NoReturn:
    _seen.refusal = CannotJudge(reason)
    raise _seen.refusal


def watch(interpreter: Any) -> None:
    kernel_class, builder = interpreter.InterpretedFunction, interpreter.interpreter_builder
    kernel_class.run = _watched(kernel_class.run)
    # Triton looks up `get_bf16` for a constant, and the interpreter's builder lacks it.
    for method in [*dir(builder), "get_bf16"]:
        for prefix, dtype in _WRONG_GETTERS.items():
            if method.startswith(prefix):
                setattr(builder, method, functools.partial(_refuse_dtype, dtype))
    for method, what in _ONLY_COMPILED.items():
        setattr(builder, method, functools.partial(refuse_missing, what))


def _watched(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def watched_run(kernel: Any, *arguments: Any, **options: Any) -> Any:
        _seen.kernel = kernel.fn.__name__
        _seen.kernels.add(_seen.kernel)
        for given in _dtypes_among([*arguments, *options.values()]):
            for part, dtype in _WRONG_DTYPES.items():
                if part in given:
                    _refuse_dtype(dtype)
        return run(kernel, *arguments, **options)

    return watched_run


def _dtypes_among(arguments: Iterable[Any]) -> Iterator[str]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _dtypes_among(argument)
        else:  # a descriptor has its tensor as `base`
            yield str(getattr(getattr(argument, "base", argument), "dtype", ""))
