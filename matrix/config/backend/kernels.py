"""Gives a backend that names a package of Triton kernels an interpreter that has it."""

import shutil
from collections.abc import Sequence
from importlib import metadata

from matrix.config.files.paths import ROOT
from runners.cell import Backend
from runners.declared.kernels import kernel_packages

BUILT_PYTHON = ROOT / ".engines" / "kernels" / "bin" / "python"  # by `make kernels`
_PRELOAD = "runners.backends.hooks.triton.preload"


def with_kernels(backend: Backend, more_packages: Sequence[str] = ()) -> Backend:
    """The user's own releases come first, since those are the ones that they train with."""
    packages = (*backend.packages, *more_packages)
    kernels = kernel_packages(packages)
    if kernels and "triton" not in kernels:
        packages += ("triton",)
    backend = backend.but(packages=tuple(dict.fromkeys(packages)))
    if not kernels or backend.serve or backend.url:
        return backend
    backend = backend.but(preload=tuple(dict.fromkeys((_PRELOAD, *backend.preload))))
    if backend.python or all(map(_is_installed, [*kernels, "triton"])) or not shutil.which(BUILT_PYTHON):
        return backend
    return backend.but(python=BUILT_PYTHON.parent.resolve() / BUILT_PYTHON.name)


def _is_installed(package: str) -> bool:
    return any(True for _ in metadata.distributions(name=package))
