"""llama.cpp's own /completion."""

from pathlib import Path
from typing import Any

import torch

from runners.backends.server.engine import Answer, Server
from runners.backends.server.gguf_file import convert
from runners.backends.server.spec import llama_cpp_source
from runners.generation import Request
from runners.models.rollouts import make_request

_GGML_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class LlamaCppServer(Server):
    path = "/completion"

    def placeholders(self, command: list[str]) -> dict[str, object]:
        values, cell = super().placeholders(command), self.setup.cell
        prompts, ggml_type = make_request(cell, self.setup.batch).prompts, _GGML_TYPES[cell.dtype.torch_name]
        gguf = self.setup.scratch / "model.gguf"
        if any("{gguf}" in word for word in command):
            source = llama_cpp_source(cell.backend)
            assert source
            convert(source, Path(str(values["model"])), gguf, ggml_type, cell.model.traits.vocab_size)
        return values | {
            "gguf": gguf,
            "ggml_type": ggml_type,
            "slots": len(prompts),
            # It is divided among the slots, and each wants room beyond its last token.
            "context": len(prompts) * (max(map(len, prompts)) + cell.new_tokens + 2),
            "threads": torch.get_num_threads(),
        }

    def greet(self) -> None:
        self.details["llama.cpp"] = str(self.client.ask("/props").get("build_info"))

    def body(self, prompt: list[int], request: Request) -> dict[str, Any]:
        return {
            "prompt": prompt,
            "n_predict": request.new_tokens,
            "temperature": request.temperature,
            "samplers": ["temperature"],
            "seed": request.seed,
            "n_probs": 1,
            "ignore_eos": True,
            "return_tokens": True,
            "cache_prompt": True,
        }

    def read(self, reply: Any) -> Answer:
        return Answer(
            tokens=reply["tokens"],
            log_probs=[each.get("logprob") for each in reply.get("completion_probabilities") or ()],
            finish_reason=reply.get("stop_type"),
            num_cached=(reply.get("timings") or {}).get("cache_n"),
        )
