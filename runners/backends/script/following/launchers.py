"""Lets each launcher read its arguments and prepare its environment, and then takes the place of its ranks.

No launcher gets as far as a port, a host file or another machine.
"""

import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch.multiprocessing
from torch.distributed import device_mesh

from runners.backends.script.fitting.settings import Settings
from runners.backends.script.following.programs import Programs
from runners.backends.script.hosting import variables
from runners.backends.script.hosting.host import Host
from runners.backends.script.wrapping import around, ours
from runners.base.imports import after_import
from runners.jobs.survey import KEPT_SIZE

_EVERY_GPU = KEPT_SIZE  # whoever launches a rank for each GPU is taken to have several


def follow_launchers(host: Host, programs: Programs, settings: Settings) -> None:
    _follow_spawn(host, programs)
    after_import("torch.distributed.launcher.api")(lambda api: _follow_elastic(api, host, programs))
    after_import("torch.distributed.run")(_count_without_gpus)
    after_import("deepspeed.launcher.runner")(lambda runner: _follow_deepspeed(runner, host, programs))
    after_import("accelerate.commands.launch")(
        lambda launch: _follow_accelerate(launch, host, programs, settings)
    )


def _follow_spawn(host: Host, programs: Programs) -> None:
    def run_own_rank(
        _original: Any, fn: Callable[..., Any], args: Any = (), nprocs: int = 1, *_rest: Any, **_more: Any
    ) -> Any:
        ours(host.require_ranks)(nprocs or _EVERY_GPU)
        programs.share()
        variables.set_as_torchrun()
        fn(host.rank, *args)
        return SimpleNamespace(join=lambda *_, **__: True)

    for name in ("spawn", "start_processes"):
        around(name, torch.multiprocessing)(run_own_rank)

    @around("init_device_mesh", device_mesh, torch.distributed)
    def see_fixed_mesh(
        original: Callable[..., Any], device_type: str, mesh_shape: Any, **options: Any
    ) -> Any:
        if host.fit and math.prod(mesh_shape) > host.num_ranks:
            ours(host.require_ranks)(math.prod(mesh_shape))
        return original(device_type, mesh_shape, **options)


def _follow_elastic(api: Any, host: Host, programs: Programs) -> None:
    @around("launch_agent", api)
    def run_own_rank(_original: Any, config: Any, entrypoint: Any, args: list[Any], **_more: Any) -> Any:
        host.see_asked(per_node=config.nproc_per_node, nodes=config.max_nodes)
        if callable(entrypoint):
            programs.share()
            variables.set_as_torchrun()
            return {host.rank: entrypoint(*args)}
        programs.run_as_ranks(programs.here([entrypoint, *args]))
        return {}


def _count_without_gpus(run: Any) -> None:
    @around("determine_local_world_size", run)
    def count(_original: Any, nproc_per_node: Any) -> int:
        return (int(nproc_per_node) if str(nproc_per_node).isdigit() else 0) or _EVERY_GPU


def _follow_deepspeed(runner: Any, host: Host, programs: Programs) -> None:
    @around("main", runner)
    def run_own_rank(_original: Any, args: list[str] | None = None) -> None:
        parsed = runner.parse_args(args)
        named = sum(
            len(node.partition(":")[2].split(",")) for node in parsed.include.split("@") if ":" in node
        )
        per_node = parsed.num_gpus if parsed.num_gpus > 0 else named or _EVERY_GPU
        host.see_asked(per_node=per_node, nodes=parsed.num_nodes)
        python = [] if parsed.no_python else [sys.executable, *(["-m"] if parsed.module else [])]
        local_rank = [] if parsed.no_local_rank else ["--local_rank=${local_rank}"]
        programs.run_as_ranks(programs.here([*python, parsed.user_script, *local_rank, *parsed.user_args]))


def _follow_accelerate(launch: Any, host: Host, programs: Programs, settings: Settings) -> None:
    """Its launchers for several GPUs end in torchrun."""
    sys.modules["accelerate.utils.launch"].is_port_in_use = lambda *_: False  # type: ignore[attr-defined]

    @around("_validate_launch_command", launch)
    def keep_to_one_machine(original: Callable[..., Any], given: Any) -> Any:
        takes_every_gpu = given.num_processes is None and not given.cpu
        arguments, config, *others = original(given)
        if takes_every_gpu and config is None:
            arguments.num_processes = _EVERY_GPU
        num_machines = max(1, arguments.num_machines or 1)
        host.see_asked(per_node=(arguments.num_processes or 1) // num_machines, nodes=num_machines)
        arguments.num_machines, arguments.machine_rank, arguments.mpirun_hostfile = 1, 0, None
        settings.in_object(arguments)
        return arguments, config, *others

    def run_here(_original: Any, *given: Any) -> None:
        program = programs.here(*launch.prepare_simple_launcher_cmd_env(given[-1]))
        if host.num_ranks > 1:
            programs.run_as_ranks(program)
        else:
            programs.run(program)

    for name in ("simple_launcher", "tpu_launcher", "tpu_pod_launcher", "sagemaker_launcher"):
        around(name, launch)(run_here)
