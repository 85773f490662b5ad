"""llama.cpp's own /completion."""

import math
from pathlib import Path
from typing import Any

import torch

from runners.backends.server.engine import Answer, Server
from runners.backends.server.gguf_file import convert
from runners.backends.server.spec import llama_cpp_source
from runners.generation import Request
from runners.models.rollouts import make_request
from runners.notes import not_tested

_GGML_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class LlamaCppServer(Server):
    """The server's usual log-probabilities are too high by up to 4e-4 on SmolLM2.

    Their softmax adds the terms one by one in fp32, which drops the small ones. That is below the noise of 16
    bits. In fp32 we take the sampler's probabilities, summed in fp64, which at temperature 1 are the model's.
    """

    path = "/completion"
    _asks_sampler = False

    def placeholders(self, command: list[str]) -> dict[str, object]:
        values = super().placeholders(command)
        cell = self.setup.cell
        prompts = make_request(cell, self.setup.batch).prompts
        ggml_type = _GGML_TYPES[cell.dtype.torch_name]
        gguf = self.setup.scratch / "model.gguf"
        if any("{gguf}" in word for word in command):
            source = llama_cpp_source(cell.backend)
            assert source
            convert(source, Path(str(values["model"])), gguf, ggml_type, cell.model.traits.vocab_size)
            self._asks_sampler = ggml_type == "f32"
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
        if self._asks_sampler:
            text = (
                f"In fp32, {self.setup.cell.backend.name} gives its sampler's probabilities, at "
                "temperature 1. The server's usual log-probabilities, whose softmax is less exact, were "
                "not tested."
            )
            self.setup.notes.note(not_tested(text))

    def body(self, prompt: list[int], request: Request) -> dict[str, Any]:
        return {
            "prompt": prompt,
            "n_predict": request.new_tokens,
            "temperature": 1.0 if self._asks_sampler else request.temperature,
            "post_sampling_probs": self._asks_sampler,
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
            log_probs=list(map(_log_prob, reply.get("completion_probabilities") or ())),
            finish_reason=reply.get("stop_type"),
            num_cached=(reply.get("timings") or {}).get("cache_n"),
        )


def _log_prob(token: dict[str, Any]) -> float | None:
    if "prob" in token:
        return math.log(token["prob"]) if token["prob"] else -math.inf
    return token.get("logprob")
