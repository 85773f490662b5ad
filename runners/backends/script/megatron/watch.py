"""Sets the hooks on megatron-core once a script imports it. Other scripts never load or change it."""

import builtins
from typing import Any

from runners.backends.script.megatron.origin import Origin
from runners.backends.script.recording.recorder import Recorder
from runners.backends.script.steps.torch_steps import TorchSteps
from runners.backends.script.wrapping import ours
from runners.jobs.specs import ScriptJob
from runners.recipe import CannotFollow


def watch_megatron(job: ScriptJob, recorder: Recorder, torch_steps: TorchSteps) -> dict[str, str]:
    """The result is filled in as the script runs, with each setting in which its model is not the cell's."""
    objections: dict[str, str] = {}
    origin = Origin(recorder.host)
    # `sys.modules` cannot tell, since the parent of this process may have imported it for another cell.
    plain_import, is_waiting = builtins.__import__, True

    @ours
    def set_hooks() -> None:
        nonlocal is_waiting
        is_waiting = False
        try:
            from runners.backends.script.megatron.hooks import hook_megatron
        except ImportError as error:
            if error.name in ("megatron", "megatron.core"):  # the script's own import will say so
                return
            raise CannotFollow(f"this release of Megatron: {error}") from error
        hook_megatron(job, recorder, origin, torch_steps, objections)

    def watching_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        is_megatron = is_waiting and not level and name.partition(".")[0] == "megatron"
        # Its own imports come while it is half loaded.
        if is_megatron and not (globals or {}).get("__name__", "").startswith("megatron."):
            set_hooks()
        return plain_import(name, globals, locals, fromlist, level)

    builtins.__import__ = watching_import
    return objections
