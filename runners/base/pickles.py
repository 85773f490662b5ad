"""Carries a script's own classes to another job. Only a confined job may load them, since that runs code."""

import io
import pickle
import pkgutil
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# A pickled tensor calls this. megatron-core 0.21 puts its own function there, and the truth has no Megatron.
_STORAGE_LOADER = "torch.storage:_load_from_bytes"

loads = pickle.loads


def dumps(value: object, reduce: Callable[[Any], Any] = lambda _: NotImplemented) -> bytes:
    """`reduce` may replace any part of the value, as a pickler's `reducer_override` does."""
    import cloudpickle  # a backend's own interpreter needs it only for this

    storage_loader = pkgutil.resolve_name(_STORAGE_LOADER)

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if part is storage_loader:
                return pkgutil.resolve_name, (_STORAGE_LOADER,)
            reduced = reduce(part)
            return super().reducer_override(part) if reduced is NotImplemented else reduced

    # Importing the script's modules again would run them again, and their globals may have been set since.
    for module in filter(_is_users_module, list(sys.modules.values())):
        cloudpickle.register_pickle_by_value(module)
    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


def _is_users_module(module: object) -> bool:
    return type(module) is ModuleType and module.__name__ in sys.modules and is_users_own(vars(module))


def is_users_own(names: Mapping[str, Any]) -> bool:
    """Whether a module with these globals is neither installed nor ours."""
    file = names.get("__file__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return False
    path = Path(file)
    is_installed = any(map(path.is_relative_to, _INSTALLED)) or _PACKAGE_FOLDERS.intersection(path.parts)
    return not is_installed and names.get("__name__", "").partition(".")[0] != "runners"
