"""What all servers share. A subclass has one engine's protocol."""

import os
import shlex
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from runners.backends.protocol import Setup
from runners.backends.server.client import Client, Unreachable, excerpt, without_secrets
from runners.backends.server.command import engine_of, find_program, unfilled_command
from runners.backends.server.output import Output
from runners.backends.server.process import ServerProcess, free_port
from runners.backends.server.routing import report_routing
from runners.declared.commands import LOOPBACK, fill
from runners.errors import UsageError
from runners.generation import Generation, Request
from runners.jobs.outputs import CannotJudge
from runners.models.checkpoint.model_folder import make_model_folder
from runners.models.hf.adapters import write_adapter
from runners.models.rollouts import make_request
from runners.notes import not_tested, not_witnessed
from runners.observe.sink import Sink

_CPU_SITE = Path(__file__).parent / "on_cpu" / "site"


@dataclass(frozen=True)
class Answer:
    """What a reply holds, before any of it is trusted."""

    tokens: list[Any] | None
    log_probs: list[Any] | None
    finish_reason: object
    num_cached: int | None  # prompt tokens that came from the prefix cache
    experts: np.ndarray | None = None  # [tokens but the last, layers, choices]


class Server:
    """Rank 0 starts the server and talks to it. The other ranks only hold its GPUs' places."""

    path: str  # where a prompt is posted
    engine: str | None = None  # the server whose flags `options` has, and whose stand-ins a CPU gets
    cache_off_flag: str | None = None
    admin_key: str | None = None

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.is_first = dist.get_rank() == 0
        self.details: dict[str, str] = {}
        self.is_on_cpu = setup.device.type == "cpu"
        self.has_adapter = False  # so far
        prompts = make_request(setup.cell, setup.batch).prompts
        self.num_prompts = len(prompts)
        self.longest_sequence = max(map(len, prompts)) + setup.cell.new_tokens
        self._process: ServerProcess | None = None
        backend = setup.cell.backend
        self.has_cache = backend.prefix_cache and not (
            backend.serve and self.cache_off_flag in backend.serve_command
        )
        if not self.is_first:
            return
        try:
            self._connect()
            with self.watching("as it started"):
                self.greet()
            if setup.cell.model.adapter:
                self.update_adapter(self._first_adapter())
        except BaseException:
            self.close()
            raise

    def body(self, prompt: list[int], request: Request) -> dict[str, Any]:
        raise NotImplementedError

    def read(self, reply: Any) -> Answer:
        raise NotImplementedError

    def greet(self) -> None:
        """Ask a ready server whatever the requests need."""

    def update_adapter(self, folder: Path) -> None:
        raise NotImplementedError

    def options(self) -> dict[str, object]:
        """The flags that this cell and device need. Those of the backend file come first."""
        return {}

    def environment(self) -> dict[str, str]:
        """The same, of the server's variables."""
        return {}

    @property
    def adapter_rank(self) -> int:
        """The highest, or 0 without an adapter."""
        adapter = self.setup.cell.model.adapter
        return (
            max([adapter.config.get("r", 8), *(adapter.config.get("rank_pattern") or {}).values()])
            if adapter
            else 0
        )

    def goes_to_sleep(self) -> bool:
        """Whether it is to sleep before this update."""
        backend = self.setup.cell.backend
        if backend.sleeps and self.is_on_cpu:
            self._note(not_tested(f"On a CPU, {backend.name} sleeps and wakes without giving up any memory."))
        return backend.sleeps

    def placeholders(self, command: list[str]) -> dict[str, object]:
        setup = self.setup
        assert setup.cell.backend.serve
        return {
            "model": make_model_folder(setup.cell.model.base, setup.hf_folder, setup.scratch),
            "scratch": setup.scratch,
            "config": setup.cell.backend.serve.folder,
            "dtype": setup.cell.dtype.name,
            "torch_dtype": setup.cell.dtype.torch_name,
            "ranks": setup.layout.num_ranks,
        }

    def generate(self, request: Request, sink: Sink) -> list[Generation]:
        if not self.is_first:
            return []
        print("matrix: waiting for the server's answers", flush=True)
        pool = ThreadPoolExecutor(len(request.prompts))
        with self.watching("while it generated"):
            # Prompts that arrive together all miss the prefix cache, so the shared prefix goes ahead.
            ahead = self._complete(0, request.but(new_tokens=1))
            futures = [pool.submit(self._complete, number, request) for number in range(len(request.prompts))]
            pool.shutdown(wait=False)  # the first failure is reported while others may still hang
            for future in as_completed(futures):
                future.result()
        answers = [future.result() for future in futures]
        report_routing(self.setup.cell, request, [answer.experts for answer in answers], sink)
        hits = [answer.num_cached or 0 for answer in (ahead, *answers[1:])]
        self._note_what_ran(sum(answer.num_cached or 0 for answer in answers))
        return [
            Generation(
                tokens=answer.tokens, log_probs=answer.log_probs, num_cached=hit if self.has_cache else None
            )
            for answer, hit in zip(answers, hits, strict=True)
        ]

    def _note_what_ran(self, num_cached: int) -> None:
        name = self.setup.cell.backend.name
        if self._process and self._process.output.has_interpreted_bf16:
            raise CannotJudge(
                f"Triton's interpreter computes bf16 wrongly, and {name} uses it; use fp32 or a GPU"
            )
        self.details["cached_prompt_tokens"] = str(num_cached)
        if self.has_cache and not num_cached:
            self._note(not_witnessed(name, "its prefix cache", since="the server reported no hit"))
        for kernel in self._process.output.stand_ins.copy() if self._process else ():
            self._note(
                not_tested(f"On a CPU, plain torch stood in for {kernel} in {name}, which was not tested.")
            )

    def _note(self, note: str) -> None:
        if note not in self.setup.notes.notes:
            self.setup.notes.note(note)

    def _first_adapter(self) -> Path:
        model = self.setup.cell.model
        assert model.adapter
        if model.adapter.file:
            return model.adapter.file.parent
        write_adapter(model, self.setup.source.adapter, self.setup.scratch / "adapter")
        return self.setup.scratch / "adapter"

    def close(self) -> None:
        if self._process:
            self._process.stop()

    @contextmanager
    def watching(self, when: str) -> Iterator[None]:
        """Blame a failed request on the server's death, if it died."""
        try:
            yield
        except UsageError as error:
            if self._process:
                self._process.raise_if_dead(when, patience=2 if isinstance(error, Unreachable) else 0.5)
                if raised := self._process.output.raised:
                    raise UsageError(f"{raised.replace('It', 'the server', 1)}. Then {error}") from None
            raise

    def _connect(self) -> None:
        backend = self.setup.cell.backend
        if backend.url:
            self.client = Client(backend.url, backend.server_timeout)
            return
        assert backend.serve
        self.setup.scratch.mkdir(parents=True, exist_ok=True)
        is_own_command = self.engine is not None and engine_of(backend) == self.engine
        words = unfilled_command(backend, self.options() if is_own_command else None)
        values = self.placeholders(words)
        port = free_port()  # chosen last, to leave others little time to take it
        self.client = Client(f"http://{LOOPBACK}:{port}", backend.server_timeout)
        command = [find_program(backend, self.engine) or words[0], *fill(words[1:], {**values, "port": port})]
        print(f"matrix: waiting for the server: {without_secrets(shlex.join(command))}", flush=True)
        output = Output([self.admin_key] if self.admin_key else [])
        self._process = ServerProcess(command, backend.serve.folder, self._variables(), output)
        self._process.wait_until(self.client.is_ready, port, backend.server_timeout)

    def _variables(self) -> dict[str, str]:
        own = self.setup.cell.backend.env
        variables = {name: value for name, value in self.environment().items() if name not in own}
        if not (self.engine and self.is_on_cpu):
            return variables
        path = os.pathsep.join(filter(None, [str(_CPU_SITE), os.environ.get("PYTHONPATH")]))
        return variables | {"PYTHONPATH": path, "MATRIX_SERVER": self.engine, "TRITON_INTERPRET": "1"}

    def _complete(self, number: int, request: Request) -> Answer:
        seed = (1009 * request.seed + number) % 2**31
        reply = self.client.ask(self.path, self.body(list(request.prompts[number]), request.but(seed=seed)))
        try:
            answer = self.read(reply)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise UsageError(
                f"the server's answer to {self.path} has another form: {excerpt(reply)}. "
                "Choose its protocol with `extends`."
            ) from None
        tokens = answer.tokens
        if tokens is not None and len(tokens) < request.new_tokens:
            raise UsageError(
                f"the server truncated prompt {number + 1}: {len(tokens)} of {request.new_tokens} tokens, "
                f"with the finish reason {excerpt(answer.finish_reason)}"
            )
        if not answer.log_probs or not all(type(log_prob) in (int, float) for log_prob in answer.log_probs):
            raise UsageError(f"the server answered prompt {number + 1} without log-probabilities")
        if tokens is None or not all(type(token) is int for token in tokens):
            raise UsageError(f"the server answered prompt {number + 1} without token ids")
        return answer


def on_first_rank(update: Callable[[Any, Path], None]) -> Callable[[Any, Path], None]:
    return lambda server, folder: update(server, folder) if server.is_first else None
