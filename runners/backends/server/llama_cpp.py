"""llama.cpp's own /completion, on a GGUF file from its own converter."""

import importlib
import math
import sys
from pathlib import Path
from typing import Any

import torch

from runners.backends.server.engine import Answer, Server
from runners.backends.server.spec import llama_cpp_source
from runners.errors import UsageError, summarize
from runners.generation import Request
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
        ggml_type = _GGML_TYPES[cell.dtype.torch_name]
        gguf = self.setup.scratch / "model.gguf"
        if any("{gguf}" in word for word in command):
            source = llama_cpp_source(cell.backend)
            if not source:  # planning has not looked, if a subclass has no spec
                raise UsageError("{gguf} needs the converter. Run `make llama-cpp`, or set LLAMA_CPP_SOURCE.")
            convert(source, Path(str(values["model"])), gguf, ggml_type, cell.model.traits.vocab_size)
            self._asks_sampler = ggml_type == "f32" and not cell.sampling.truncates
        return values | {
            "gguf": gguf,
            "ggml_type": ggml_type,
            "slots": self.num_prompts,
            "context": self.num_prompts * (self.longest_sequence + 2),  # each slot wants room beyond its end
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
            "samplers": ["temperature", *(["top_k", "top_p"] if request.truncates else [])],
            "top_k": request.top_k or 0,
            "top_p": request.top_p,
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


def convert(source: Path, model: Path, file: Path, ggml_type: str, vocab_size: int) -> None:
    """As `convert_hf_to_gguf.py` does, but in this process, which has imported torch already."""
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    gguf, conversion = map(importlib.import_module, ("gguf", "conversion"))
    settings = conversion.ModelBase.load_hparams(model, False)
    architecture = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
    try:
        converter_class = conversion.get_model_class(architecture)
    except NotImplementedError:
        raise UsageError(f"llama.cpp's converter does not know {architecture}") from None
    file_type = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16"}[ggml_type]
    if getattr(converter_class, "supports_mtp_export", False):
        converter_class.no_mtp = True  # `--no-mtp`: a miniature has no head that drafts tokens
    try:
        with torch.inference_mode():
            converter = converter_class(model, gguf.LlamaFileType[file_type], file)
            if architecture == "GPT2LMHeadModel":
                _follow_gpt2_config(converter)
            converter.set_vocab = lambda: _write_numbered_vocabulary(converter.gguf_writer, vocab_size)
            converter.write()
    except Exception as error:
        raise UsageError(f"llama.cpp's converter failed on {architecture}: {summarize(error)}") from error


def _follow_gpt2_config(converter: Any) -> None:
    """The converter reads an older name for the positions, and takes an MLP for 4 times the hidden size."""
    settings, writer = converter.hparams, converter.gguf_writer
    settings.setdefault("n_ctx", settings["n_positions"])
    add_width = writer.add_feed_forward_length
    writer.add_feed_forward_length = lambda usual: add_width(settings.get("n_inner") or usual)


def _write_numbered_vocabulary(writer: Any, size: int) -> None:
    """Only ids are exchanged, and real tokenizers get in the way.

    The converter refuses one that it has not seen, such as a miniature's, and the server gives no
    log-probability for a token that ends inside a UTF-8 character.
    """
    # This kind has no end token. `ignore_eos` would mask one, and so change the sampler's probabilities.
    writer.add_tokenizer_model("rwkv")
    writer.add_token_list([f"[{number}]" for number in range(size)])
