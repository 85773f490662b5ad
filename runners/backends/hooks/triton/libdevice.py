"""NumPy in place of libdevice, the GPU's maths library. Triton's own functions for it return None here."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from runners.backends.hooks.triton import launches

# Those that NumPy has under the same name. `fast_expf` and its like count as `exp`.
_IN_NUMPY = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "tanh", "rint")


def compute_in_numpy(interpreter: Any) -> None:
    import numpy
    from triton.language.extra import libdevice

    known = {name: getattr(numpy, name) for name in _IN_NUMPY}
    known["rsqrt"] = lambda values: 1 / numpy.sqrt(values)
    known["erf"] = lambda values: numpy.vectorize(math.erf, otypes=[values.dtype])(values)
    for name, stub in inspect.getmembers(libdevice, inspect.isfunction):
        plain = name.removeprefix("fast_").removesuffix("f") if name.startswith("fast_") else name
        if plain in known:
            _redirect(stub, functools.partial(_apply, interpreter, name, known[plain]))
        else:
            _redirect(stub, functools.partial(launches.refuse_missing, f"libdevice.{name}"))


def _apply(interpreter: Any, name: str, function: Callable[[Any], Any], values: Any) -> Any:
    launches.see_stand_in(name)
    values = interpreter.interpreter_semantic.to_tensor(values)
    return type(values)(interpreter.interpreter_builder.unary_op(values.handle, function), values.type)


def _redirect(stub: Any, target: Callable[..., Any]) -> None:
    """In place, since a kernel's module may have imported the stub by name already."""
    stub.__code__, stub.__kwdefaults__ = _call.__code__, {"target": target}


def _call(*arguments: Any, target: Callable[..., Any]) -> Any:
    return target(*arguments)
