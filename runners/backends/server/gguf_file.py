"""Makes a GGUF file with llama.cpp's own converter."""

import importlib
import sys
from pathlib import Path
from typing import Any

import torch

from runners.errors import UsageError, summarize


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
            converter.set_vocab = lambda: _write_numbered_vocabulary(converter.gguf_writer, vocab_size)
            converter.write()
    except Exception as error:
        raise UsageError(f"llama.cpp's converter failed on {architecture}: {summarize(error)}") from error


def _write_numbered_vocabulary(writer: Any, size: int) -> None:
    """Only ids are exchanged, and real tokenizers get in the way.

    The converter refuses one that it has not seen, such as a miniature's, and the server gives no
    log-probability for a token that ends inside a UTF-8 character.
    """
    # This kind has no end token. `ignore_eos` would mask one, and so change the sampler's probabilities.
    writer.add_tokenizer_model("rwkv")
    writer.add_token_list([f"[{number}]" for number in range(size)])
