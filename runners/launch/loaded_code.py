"""The loaded files that can change while every version number stays: plugins and editable installs."""

import itertools
import os
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from runners.records import file_digest

_SEEN_UP_TO_HERE = "runners.launch.loaded_code.mark"
_digests: dict[str, str] = {}


def unversioned_code() -> dict[str, str]:
    """File: digest. A warm parent calls this too, so that its jobs need look only at what they loaded."""
    names = list(itertools.takewhile(_SEEN_UP_TO_HERE.__ne__, reversed(sys.modules)))
    installed = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep)
    for module in map(sys.modules.get, names):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if (
            isinstance(file, str)
            and os.path.isabs(file)
            and not file.startswith(installed)
            and "site-packages" not in file
            and "dist-packages" not in file
            and not os.path.basename(file).startswith("_remote_module_")  # torch writes these at import
        ):
            _digests[file] = file_digest(Path(file))
    sys.modules.pop(_SEEN_UP_TO_HERE, None)
    sys.modules[_SEEN_UP_TO_HERE] = ModuleType(_SEEN_UP_TO_HERE)
    return dict(_digests)
