"""Checks the failures that a file foresees: a backend's known faults, and a sweep's `expect`."""

import math
import re
from collections.abc import Collection
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from matrix.config.catalog import Catalog
from runners.cell import Backend, Check, KnownFault
from runners.declared.check_specs import IDENTICAL
from runners.errors import UsageError, unknown
from runners.execute.retries.known_faults import FAULT_TRAITS
from runners.layout import PARTS

# Bits that differ have no size, so only `.inf` covers them.
_COMPARE_BITS = ("weights", "replicas", "reload", IDENTICAL)


def require_bound(max_error: float | None, checks: Collection[Check], where: str) -> float:
    sized = [check for check in checks if check not in _COMPARE_BITS]
    if max_error is None:
        raise UsageError(
            f"{where}: max_error is missing. Give the largest `error` that you accept, "
            f"or .inf for bits that differ in {', '.join(_COMPARE_BITS)}."
        )
    if math.isinf(max_error) and sized:
        raise UsageError(
            f"{where}: max_error: .inf would cover any failure of {sized[0]}. "
            "Give the largest `error` that you accept."
        )
    return max_error


def with_checked_faults(backend: Backend, catalog: Catalog, path: Path) -> Backend:
    """The backend with the faults that `accept_faults` names marked as accepted."""
    names = {fault.name for fault in backend.known_faults if fault.name}
    for name in backend.accept_faults:
        if backend.known_faults and name not in names:
            raise UsageError(f"{path}: accept_faults: {unknown('known fault', name, names)}")
    faults = []
    for fault in backend.known_faults:
        _check_fault(fault, catalog, f"{path}: known_faults")
        faults.append(fault.but(is_accepted=fault.is_accepted or fault.name in backend.accept_faults))
    return backend.but(known_faults=tuple(faults))


def _check_fault(fault: KnownFault, catalog: Catalog, where: str) -> None:
    """Refuses a misspelt condition, which would silently never hold, or always hold if it starts with `!`."""
    if fault.crashes and not fault.workaround:
        raise UsageError(f"{where}: `crashes` needs a `workaround`, or it would excuse any crash.")
    if not fault.workaround:  # with one, the run that avoids the fault bounds what else can be wrong
        require_bound(fault.max_error, fault.checks, where)
    parts = [re.sub(r"^!|\d+$", "", word) for word in fault.layout + fault.reload_layout]
    conditions = [
        *(("layout part", part, PARTS) for part in parts),
        *(("trait", word.removeprefix("!"), FAULT_TRAITS) for word in fault.traits),
        *(("dtype", word, catalog.names("dtype")) for word in fault.dtypes),
    ]
    for what, word, choices in conditions:
        if word not in choices:
            raise UsageError(f"{where}: {unknown(what, word, choices)}")
    try:
        for specifier in fault.versions.values():
            SpecifierSet(specifier)
    except InvalidSpecifier as error:
        raise UsageError(f"{where}: {error}. Write versions as '==0.20.3' or '<0.17'.") from None
