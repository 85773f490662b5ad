"""The folder that a script gets as `{model}`: the cell's weights, with a tokenizer."""

import fcntl
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from runners.cell import Dtype, Model
from runners.confinement import process
from runners.models.checkpoint.files import TOKENIZER_FILES, has_tokenizer, weight_files, without_kernels
from runners.models.hf.config import load_config, parse_config, plain_fields
from runners.models.vision import family_of
from runners.models.vision.family import Family

_NUM_BYTES = 256
# These bytes occur in no UTF-8 text, so their ids are free, and the vocabulary needs no more than 256.
_SPECIAL_TOKENS = {0xFC: "<|pad|>", 0xFD: "<|endoftext|>", 0xFE: "<|im_start|>", 0xFF: "<|im_end|>"}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def make_model_folder(model: Model, weights: Path, folder: Path) -> Path:
    """Makes the folder from copies and links, since `weights` is the user's checkpoint or a cache entry."""
    if model.is_own:  # it has no weights to give, but a script may want a tokenizer that needs no download
        _byte_tokenizer(_NUM_BYTES).save_pretrained(folder / "model")
        return folder / "model"
    base = _mirror(weights, folder / "model")
    _restore_config(model, base / "config.json")
    if model.miniature and model.keeps_vocabulary and model.folder:
        for file in (file for pattern in TOKENIZER_FILES for file in model.folder.glob(pattern)):
            if file.is_file():
                shutil.copyfile(file, base / file.name)
    family = family_of(load_config(model)) if model.traits.vision else None
    if not has_tokenizer(base):
        _byte_tokenizer(model.traits.vocab_size, family).save_pretrained(base)
    if family and not any(base.glob("*processor_config.json")):
        _save_processor(family, base)
    if not (model.adapter and model.adapter.file):
        return base
    adapter = _mirror(model.adapter.file.parent, folder / "adapter")
    config = {**model.adapter.config, "base_model_name_or_path": str(base)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    if not has_tokenizer(adapter):
        for file in base.iterdir():
            if not file.name.startswith(("config", "model")) and not (adapter / file.name).exists():
                (adapter / file.name).symlink_to(file)
    return adapter


def store_in_dtype(model: Model, dtype: Dtype, folder: Path, asks_for_fp32: bool) -> None:
    """Makes a miniature a bf16 checkpoint in a 16-bit cell, unless its own config names a dtype.

    `from_pretrained` keeps the checkpoint's dtype, which so decides whether a script has master weights.
    A real checkpoint stays as it is, since that is the one that the user will train.
    """
    if not model.miniature:
        return
    # One that stands for a real checkpoint is loaded as that would be, in whichever cell.
    usual = "float32" if dtype.num_bytes == 4 or model.keeps_vocabulary else "bfloat16"
    name = "float32" if asks_for_fp32 else _own_fields(model).get("dtype") or usual
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"dtype": name}))
    if name == "float32":
        return
    for file in weight_files(folder):
        tensors = load_file(file)
        for key, values in tensors.items():
            # Only where no value changes. bf16 would round a router's bias, and fp16 some weights too.
            if values.dtype == torch.float32 and values.bfloat16().float().equal(values):
                tensors[key] = values.bfloat16()
        file.unlink()  # a link into the cache
        save_file(tensors, file, metadata={"format": "pt"})


def likely_padding(model: Model, folder: Path) -> tuple[int, ...]:
    if model.is_own:
        return ()
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    return tuple({0, tokenizer.pad_token_id, tokenizer.eos_token_id} - {None})


def _mirror(source: Path, folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)  # a dumped job may run again
    folder.mkdir(parents=True)
    for file in filter(Path.is_file, source.iterdir()):
        if file.suffix in (".json", ".jinja", ".txt"):
            (folder / file.name).write_bytes(file.read_bytes())
        else:
            (folder / file.name).symlink_to(_safe_from_script(file, folder))
    return folder


def _safe_from_script(file: Path, folder: Path) -> Path:
    """The file, or a copy that the ranks share if the kernel would let native code write through a link."""
    confinement = process.current()
    if not (confinement and confinement.enforced.allows(file.resolve())):
        return file
    copy = folder.parents[1] / f"{folder.name}_copy" / file.name
    copy.parent.mkdir(exist_ok=True)
    with copy.parent.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not copy.exists():
            shutil.copyfile(file, copy.with_name(".draft")).rename(copy)
    return copy


def _restore_config(model: Model, path: Path) -> None:
    """A miniature is saved with `use_cache` off, which would hide what the real config does to packing."""
    saved = without_kernels(json.loads(path.read_bytes()))
    if model.miniature:
        own = _own_fields(model)
        kept = ("use_cache", "dtype", *(["pad_token_id"] if model.keeps_vocabulary else []))
        saved |= {key: own[key] for key in kept if own.get(key) is not None}
        if text := own.get("text_config"):
            saved["text_config"] |= {key: text[key] for key in kept if text.get(key) is not None}
    path.write_text(json.dumps(saved))


def _own_fields(model: Model) -> dict[str, Any]:
    return plain_fields(parse_config(model.config, model.folder, model.trust_remote_code))


def _save_processor(family: Family, folder: Path) -> None:
    fields = family.processor_fields()
    images = family.image_processor().to_dict() | {"processor_class": fields["processor_class"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps(fields))


def _byte_tokenizer(vocab_size: int, family: Family | None = None) -> PreTrainedTokenizerFast:
    """A tokenizer of bytes, as long as the embedding so that `resize_token_embeddings` changes nothing."""
    unused = {number: f"<unused{number}>" for number in range(vocab_size)}
    names = unused | bytes_to_unicode() | _SPECIAL_TOKENS
    of_pictures = family.special_tokens if family else {}
    names |= {getattr(family and family.config, field): text for field, (_, text) in of_pictures.items()}
    tokenizer = Tokenizer(models.BPE({name: number for number, name in names.items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    pad, end_of_text, start, end = _SPECIAL_TOKENS.values()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad,
        eos_token=end,
        bos_token=start,
        unk_token=end_of_text,
        extra_special_tokens=dict(of_pictures.values()),
        chat_template=_with_parts(_CHAT_TEMPLATE, family.in_template) if family else _CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def _with_parts(template: str, picture: str) -> str:
    """The template for messages whose content may be a list of texts and pictures."""
    macro = (
        "{% macro said(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content %}"
        f"{{{{ part['text'] if part['type'] == 'text' else '{picture}' }}}}"
        "{% endfor %}{% endif %}{% endmacro %}"
    )
    return macro + template.replace("message['content']", "said(message['content'])")
