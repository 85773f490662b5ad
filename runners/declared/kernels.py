"""The packages of Triton kernels that a backend can name among its `packages`."""

from collections.abc import Iterable

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# By pip's name, the module.
_MODULES = {
    "triton": "triton",
    "liger-kernel": "liger_kernel",
    "fla-core": "fla",
    "flash-linear-attention": "fla",
    "mamba-ssm": "mamba_ssm",
}


def kernel_packages(requirements: Iterable[str]) -> dict[str, str]:
    """Those among the requirements, each with its module."""
    names = (canonicalize_name(Requirement(requirement).name) for requirement in requirements)
    return {name: _MODULES[name] for name in names if name in _MODULES}
