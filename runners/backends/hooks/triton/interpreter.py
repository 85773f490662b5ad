"""Makes Triton's interpreter take the kernels that its compiler takes. No kernel is changed.

Triton has no public hook for any of this, so each function says which of its private names it uses.
"""

import ast
import functools
import math
import os
from dataclasses import replace
from typing import Any

from runners.backends.hooks.triton import launches, libdevice, packages
from runners.base.imports import after_import


@functools.cache
def prepare_interpreter() -> None:
    """It imports nothing, and may be called before or after the kernels are imported."""
    after_import("triton.runtime.interpreter")(_adapt)
    if _is_on():
        packages.admit_cpus()


def _is_on() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


def _adapt(interpreter: Any) -> None:
    if not _is_on():
        return
    if not hasattr(interpreter.InterpretedFunction, "run"):  # as in Triton 3.4, which comes with torch 2.8
        interpreter.GridExecutor.__call__ = launches.refuse_old_release
        return
    launches.watch(interpreter)
    libdevice.compute_in_numpy(interpreter)
    _make_scalars_tensors(interpreter)
    _choose_smallest_config()
    _patch_language_once_a_launch(interpreter)
    # These tests take a quarter of the time, and only Triton's debug mode reads their result.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _make_scalars_tensors(interpreter: Any) -> None:
    """Compiled, a float argument is an fp32 tensor and a loop's index has `.to`. Here both are Python's."""
    convert = interpreter._implicit_cvt

    def convert_floats_too(argument: Any) -> Any:
        is_float = isinstance(argument, float)
        return interpreter.interpreter_semantic.to_tensor(argument) if is_float else convert(argument)

    interpreter._implicit_cvt = convert_floats_too
    rewriter = interpreter.FunctionRewriter
    rewrite = rewriter.ast_transformer.visit
    rewriter.ast_transformer = _CastsOfScalars(rewrite)


class _CastsOfScalars:
    """After Triton's own rewriting of a kernel, makes a tensor of the `x` in each `x.to(...)`."""

    def __init__(self, rewrite: Any) -> None:
        self._rewrite = rewrite

    def visit(self, kernel: ast.AST) -> ast.AST:
        kernel = self._rewrite(kernel)
        casts = [node for node in ast.walk(kernel) if isinstance(node, ast.Attribute) and node.attr == "to"]
        for cast in casts:
            to_tensor = ast.Attribute(ast.Name("interpreter_semantic", ast.Load()), "to_tensor", ast.Load())
            cast.value = ast.Call(to_tensor, [cast.value, ast.Constant(False)], [])
        return kernel


def _choose_smallest_config() -> None:
    """`Autotuner._bench` times a config on a GPU. The smallest blocks give a miniature the most edges."""
    from triton.runtime.autotuner import Autotuner

    def size_of_blocks(_tuner: Any, *_arguments: Any, config: Any, **_options: Any) -> list[int]:
        return [math.prod(size for size in config.kwargs.values() if type(size) is int and size)]

    Autotuner._bench = size_of_blocks


def _patch_language_once_a_launch(interpreter: Any) -> None:
    """`_patch_lang` goes through all of `triton.language` again at each call of a function such as `tl.sum`.

    That is most of a kernel's time. It depends only on the function's module, and holds for the launch.
    """
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: set[str] = set()

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments: Any, **options: Any) -> Any:
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
