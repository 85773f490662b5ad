"""What all servers share. A subclass has one engine's protocol."""

import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from runners.backends.protocol import Setup
from runners.backends.server.client import Client, Unreachable, excerpt, without_secrets
from runners.backends.server.command import find_program, unfilled_command
from runners.backends.server.process import ServerProcess, free_port
from runners.declared.commands import LOOPBACK, fill
from runners.errors import UsageError
from runners.generation import Generation, Request
from runners.models.checkpoint.model_folder import make_model_folder
from runners.notes import not_witnessed
from runners.observe.sink import Sink


@dataclass(frozen=True)
class Answer:
    """What a reply holds, before any of it is trusted."""

    tokens: list[Any] | None
    log_probs: list[Any] | None
    finish_reason: object
    num_cached: int | None  # prompt tokens that came from the prefix cache


class Server:
    """Rank 0 starts the server and talks to it. The other ranks only hold its GPUs' places."""

    path: str  # where a prompt is posted

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.is_first = dist.get_rank() == 0
        self.details: dict[str, str] = {}
        self._process: ServerProcess | None = None
        if not self.is_first:
            return
        try:
            self._connect()
            with self.watching("as it started"):
                self.greet()
        except BaseException:
            self.close()
            raise

    def body(self, prompt: list[int], request: Request) -> dict[str, Any]:
        raise NotImplementedError

    def read(self, reply: Any) -> Answer:
        raise NotImplementedError

    def greet(self) -> None:
        """Ask a ready server whatever the requests need."""

    def placeholders(self, command: list[str]) -> dict[str, object]:
        setup = self.setup
        assert setup.cell.backend.serve
        return {
            "model": make_model_folder(setup.cell.model, setup.hf_folder, setup.scratch),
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
            self._complete(0, request.but(new_tokens=1))
            futures = [pool.submit(self._complete, number, request) for number in range(len(request.prompts))]
            pool.shutdown(wait=False)  # the first failure is reported while others may still hang
            for future in as_completed(futures):
                future.result()
        answers = [future.result() for future in futures]
        num_cached = sum(answer.num_cached or 0 for answer in answers)
        self.details["cached_prompt_tokens"] = str(num_cached)
        if not num_cached:
            name = self.setup.cell.backend.name
            self.setup.notes.note(not_witnessed(name, "its prefix cache", since="the server reported no hit"))
        return [Generation(tokens=answer.tokens, log_probs=answer.log_probs) for answer in answers]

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
                self._process.raise_if_dead(when, patience=2 if isinstance(error, Unreachable) else 0)
            raise

    def _connect(self) -> None:
        backend = self.setup.cell.backend
        if backend.url:
            self.client = Client(backend.url, backend.server_timeout)
            return
        assert backend.serve
        if self.setup.device.type == "cuda" and torch.cuda.device_count() < self.setup.layout.num_ranks:
            raise UsageError("a server's ranks cannot share a GPU. Set ranks_per_gpu=1.")
        self.setup.scratch.mkdir(parents=True, exist_ok=True)
        words = unfilled_command(backend)
        values = self.placeholders(words)
        port = free_port()  # chosen last, to leave others little time to take it
        self.client = Client(f"http://{LOOPBACK}:{port}", backend.server_timeout)
        command = [find_program(backend) or words[0], *fill(words[1:], {**values, "port": port})]
        print(f"matrix: waiting for the server: {without_secrets(shlex.join(command))}", flush=True)
        self._process = ServerProcess(command, backend.serve.folder)
        self._process.wait_until(self.client.is_ready, port, backend.server_timeout)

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
