"""A cell's dependencies as `out` holds them: no secret in a path, and no digest to test a guess on."""

import re
from pathlib import Path

from runners.privacy.private import keyed_digest
from runners.privacy.redactor import Redactor
from runners.provenance.inventory import Dependencies, Inventory
from runners.provenance.reads import Reads, signature


def store_dependencies(dependencies: Dependencies, redactor: Redactor, path: Path) -> None:
    _sealed(dependencies, _stand_ins(redactor)).write(path)


def are_unchanged(path: Path, redactor: Redactor, inventory: Inventory) -> bool:
    stored, stand_ins = Dependencies.read(path), _stand_ins(redactor)
    # The stand-in of a secret that has changed is left as it is, and the state then differs.
    reads = _replaced(stored.reads, {stand_in: value for value, stand_in in stand_ins.items()})
    reads = reads.but(files={file: signature(file) for file in reads.files})
    now = _sealed(Dependencies(reads=reads, state=inventory.state(reads)), stand_ins)
    return not reads.is_partial and now == stored


def _stand_ins(redactor: Redactor) -> dict[str, str]:
    return {value: f"[redacted {keyed_digest(ascii(value))[:8]}]" for value in redactor.labels}


def _sealed(dependencies: Dependencies, stand_ins: dict[str, str]) -> Dependencies:
    """The record without secrets. A file may hold nothing but a password, so its digest is keyed too."""
    reads = dependencies.reads
    files = {file: keyed_digest(file, mark) for file, mark in reads.files.items()}
    return Dependencies(
        reads=_replaced(reads.but(files=files), stand_ins), state=keyed_digest(dependencies.state)
    )


def _replaced(reads: Reads, replacements: dict[str, str]) -> Reads:
    pattern = re.compile("|".join(map(re.escape, sorted(replacements, key=len, reverse=True))) or "(?!)")

    def replace(text: str) -> str:
        return pattern.sub(lambda match: replacements[match[0]], text)

    names = {field: frozenset(map(replace, value)) for field, value in reads if isinstance(value, frozenset)}
    return reads.but(files={replace(file): mark for file, mark in reads.files.items()}, **names)
