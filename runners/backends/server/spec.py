"""What each kind of server can run."""

import os
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from runners.backends.server.command import LLAMA_CPP, engine_of, find_program, unfilled_command
from runners.backends.spec import SAMPLER_METHODS, BackendSpec, tokenizer_obstacles, undivided_heads
from runners.cell import Backend, Cell
from runners.generation import SHARED_PREFIX
from runners.obstacles import Unjudged

_NOT_IN_FP16_ON_VLLM = ("gemma2", "gemma3", "gemma3_text", "glm4")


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
    owns_its_gpus = True
    made: str | None = None  # its name in `make servers`

    def own_versions(self, backend: Backend) -> dict[str, str]:
        program, engine = find_program(backend, self.made), engine_of(backend)
        if not (program and engine):
            return {}
        folders = Path(program).parents[1].glob("lib/python*/*-packages")
        found = next(iter(metadata.distributions(name=engine, path=list(map(str, folders)))), None)
        return {engine: found.version} if found else {}

    def hides_layers(self, cell: Cell) -> bool:
        return _uses(cell.backend, "{model}") or _uses(cell.backend, "{gguf}")

    def obstacles(self, cell: Cell) -> Iterator[str]:
        if cell.layout.tp > 1 and not _uses(cell.backend, "{ranks}"):
            yield f"the command of {cell.backend.name} has no {{ranks}}, so it cannot follow tp"
        yield from undivided_heads(cell, "tp")
        yield from tokenizer_obstacles(cell)
        if not self.takes_adapters:
            yield from _adapter_obstacles(cell)

    def why_absent(self, backend: Backend) -> str | None:
        assert backend.serve
        if backend.pip or find_program(backend, self.made):
            return None
        return f"{backend.serve.words[0]} is not installed" + ("; run `make servers`" if self.made else "")


class GpuServerSpec(ServerSpec):
    """A server that takes new weights, and has no way to run on a CPU."""

    methods: tuple[str, ...] = ("generate", "update_weights")
    needs_gpu = True


class _RolloutServerSpec(ServerSpec):
    methods = SAMPLER_METHODS
    reports_routing = True
    takes_adapters = True
    keeps_adapters_in_fp32 = False


class VllmSpec(_RolloutServerSpec):
    made = "vllm"

    def obstacles(self, cell: Cell) -> Iterator[str]:
        yield from super().obstacles(cell)
        if cell.dtype.torch_name == "float16" and cell.model.traits.model_type in _NOT_IN_FP16_ON_VLLM:
            yield f"vLLM refuses {cell.model.traits.model_type} in fp16"
        rope = cell.model.traits.config.values.get("rope_parameters") or {}
        if cell.model.miniature and rope.get("rope_type") == "yarn":
            positions = int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1))
            if positions < SHARED_PREFIX + (cell.input.length or 0) + cell.new_tokens:
                yield Unjudged(
                    f"vLLM has YaRN's angles for only {positions} positions of this miniature; "
                    "lower new_tokens=, or use the real weights with depth="
                )

    def obstacle_on_gpus(self, cell: Cell) -> str | None:
        is_latent = cell.model.traits.config.get("kv_lora_rank")
        if cell.dtype.num_bytes == 4 and (_head_size(cell) < 16 or is_latent):
            return "in fp32, vLLM has no GPU kernel for latent attention, or for heads narrower than 16"
        return None


class SglangSpec(_RolloutServerSpec):
    made = "sglang"

    def obstacle_on_gpus(self, cell: Cell) -> str | None:
        if cell.dtype.num_bytes == 4 and not _uses(cell.backend, "--attention-backend"):
            return "SGLang's usual attention on a GPU takes no fp32, and the file names no attention_backend"
        return None


class LlamaCppSpec(ServerSpec):
    layout_parts = ()

    def obstacles(self, cell: Cell) -> Iterator[str]:
        """Published checkpoints have the shapes that llama.cpp assumes, and a miniature may have others."""
        yield from super().obstacles(cell)
        traits, config = cell.model.traits, cell.model.traits.config
        if config.get("linear_key_head_dim") != config.get("linear_value_head_dim"):
            yield "llama.cpp takes a delta net's keys and values to be equally wide"
        if traits.model_type == "phi3" and _head_size(cell) * traits.num_heads != traits.hidden_size:
            yield "llama.cpp takes Phi-3's heads to add up to its hidden size"
        full_layers = [layer for layer, window in enumerate(traits.windows) if not window]
        is_every_sixth = full_layers and full_layers == list(range(5, traits.num_layers, 6))
        if traits.model_type == "gemma3_text" and not is_every_sixth:
            yield "llama.cpp gives every sixth layer of Gemma 3 full attention, and aborts if there is none"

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


def _head_size(cell: Cell) -> int:
    traits = cell.model.traits
    return traits.config.get("head_dim") or traits.hidden_size // traits.num_heads


def _adapter_obstacles(cell: Cell) -> Iterator[str]:
    if cell.model.adapter:
        yield Unjudged("matrix hands an adapter only to a vLLM or SGLang that it starts; merge it first")


def _uses(backend: Backend, placeholder: str) -> bool:
    return any(placeholder in word for word in unfilled_command(backend))
