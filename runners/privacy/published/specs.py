"""The specs that `dump=true` leaves in `out`. What they may not show stays in their private folder."""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runners.base.records import write_atomically
from runners.privacy.private import POINTER

_STAND_IN = re.compile(r"withheld as item (\d+) of (/.*\.withheld)")


def store_spec(spec: Path, public: Path, show: Callable[[Any], Any]) -> None:
    """Writes the spec into the folder `public`, with a stand-in for each value that `show` would change."""
    withheld: list[Any] = []

    def masked(real: Any, shown: Any, is_data: bool = False) -> Any:
        if real == shown:
            return real
        if isinstance(real, dict) and not is_data:
            return {
                key: [masked(row, None, True) for row in value]
                if key == "prompts"
                else masked(value, shown[key])
                for key, value in real.items()
            }
        if isinstance(real, list) and not is_data:
            return [masked(*pair) for pair in zip(real, shown, strict=True)]
        withheld.append(real)
        return f"withheld as item {len(withheld) - 1} of {spec.with_suffix('.withheld')}"

    real = json.loads(spec.read_bytes())
    write_atomically(public / spec.name, json.dumps(masked(real, show(real)), indent=1))
    write_atomically(spec.with_suffix(".withheld"), json.dumps(withheld))


def whole_spec(spec: Path) -> Path:
    """For a spec in `out`, a private copy with its values back and the user's edits kept."""
    folders = [Path(os.fsdecode(pointer.read_bytes())) for pointer in spec.parent.glob(POINTER)]

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restored(child) for key, child in value.items()}
        if isinstance(value, list):
            return list(map(restored, value))
        if not (isinstance(value, str) and (match := _STAND_IN.fullmatch(value))):
            return value
        folders.append(Path(match[2]).parent)
        return json.loads(Path(match[2]).read_bytes())[int(match[1])]

    try:
        whole = restored(json.loads(spec.read_bytes()))
        if folders:
            write_atomically(folders[0] / spec.name, json.dumps(whole))
    except FileNotFoundError:
        sys.exit(f"The job's files are no longer in {folders[0]}. Run the cell again with dump=true.")
    return folders[0] / spec.name if folders else spec
