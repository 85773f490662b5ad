"""What each kind of server can run."""

import os
from collections.abc import Iterator
from pathlib import Path

from runners.backends.server.command import LLAMA_CPP, find_program, unfilled_command
from runners.backends.spec import BackendSpec, tokenizer_obstacles, undivided_heads
from runners.cell import Backend, Cell
from runners.obstacles import Unjudged


class RunningServerSpec(BackendSpec):
    """A server at a `url`. Others may be using it, so its weights are never replaced."""

    methods: tuple[str, ...] = ("generate",)
    reports_routing = False
    reads_model_folder = True

    def obstacles(self, cell: Cell) -> Iterator[str]:
        if cell.model.miniature:
            yield "a running server has no miniature's weights; give model= the checkpoint that it serves"
        yield from _adapter_obstacles(cell)


class ServerSpec(BackendSpec):
    """A server that matrix starts."""

    layout_parts: tuple[str, ...] = ("tp",)
    methods: tuple[str, ...] = ("generate",)
    reports_routing = False
    reads_model_folder = True

    def obstacles(self, cell: Cell) -> Iterator[str]:
        if cell.layout.tp > 1 and not _uses(cell.backend, "{ranks}"):
            yield f"the command of {cell.backend.name} has no {{ranks}}, so it cannot follow tp"
        yield from undivided_heads(cell, "tp")
        yield from tokenizer_obstacles(cell)
        yield from _adapter_obstacles(cell)

    def why_absent(self, backend: Backend) -> str | None:
        assert backend.serve
        return None if backend.pip or find_program(backend) else f"{backend.serve.words[0]} is not installed"


class GpuServerSpec(ServerSpec):
    """vLLM and SGLang."""

    methods = ("generate", "update_weights")
    needs_gpu = True


class LlamaCppSpec(ServerSpec):
    layout_parts = ()

    def why_absent(self, backend: Backend) -> str | None:
        if reason := super().why_absent(backend):
            return f"{reason}; run `make llama-cpp`"
        if _uses(backend, "{gguf}") and not llama_cpp_source(backend):
            return "llama.cpp's converter is not installed; run `make llama-cpp`, or set LLAMA_CPP_SOURCE"
        return None


def llama_cpp_source(backend: Backend) -> Path | None:
    named = backend.env.get("LLAMA_CPP_SOURCE") or os.environ.get("LLAMA_CPP_SOURCE")
    folder = Path(named).expanduser().absolute() if named else LLAMA_CPP / "source"
    return folder if (folder / "conversion").is_dir() else None


def _adapter_obstacles(cell: Cell) -> Iterator[str]:
    if cell.model.adapter:
        yield Unjudged("matrix cannot hand an adapter to a server; merge it into its model first")


def _uses(backend: Backend, placeholder: str) -> bool:
    return any(placeholder in word for word in unfilled_command(backend))
