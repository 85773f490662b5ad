"""What a stored result says of its cell and its logs."""

from pathlib import Path
from typing import Any

from runners.cell import Backend, Cell
from runners.execute.redaction import redact
from runners.result import CellResult

_LOG_TAIL_LINES = 30
_MAX_STORED_PROMPTS = 100_000  # characters
# These would make up most of result.json. They follow from the model's config and the backend's file, and a
# check names the known fault that it met.
_BULKY: dict[str, Any] = {
    "model": {"traits": {"parameters", "config"}, "full_size": {"parameters", "config"}},
    "backend": {"known_faults"},
}


def ready_to_store(result: CellResult, cell: Cell, log: Path) -> CellResult:
    backends = filter(None, [cell.twin.backend if cell.twin else None, cell.sampler, cell.backend])
    env = {name: value for backend in backends for name, value in backend.env.items()}
    return result.but(
        checks=tuple(check.but(reason=redact(check.reason, env)) for check in result.checks),
        cell=_as_data(cell),
        log_tail=redact(_tail(log), env),
    )


def _as_data(cell: Cell) -> dict[str, Any]:
    def without_secrets(backend: Backend) -> Backend:
        return backend.but(env={name: redact(value, backend.env) for name, value in backend.env.items()})

    cell = cell.but(
        backend=without_secrets(cell.backend), sampler=cell.sampler and without_secrets(cell.sampler)
    )
    if len(str(cell.input.prompts)) > _MAX_STORED_PROMPTS:
        cell = cell.but(input=cell.input.but(prompts=()))
    twin = cell.twin and _as_data(cell.twin)
    return cell.but(twin=None).model_dump(mode="json", exclude=_BULKY) | {"twin": twin}


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 6000))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-_LOG_TAIL_LINES:])
    except OSError:
        return ""
