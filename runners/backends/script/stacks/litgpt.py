"""litgpt: it knows each checkpoint's config by name, so a miniature needs no download but the tokenizer."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from runners.backends.script.hosting.host import Host
from runners.backends.script.stacks.stack import Stack
from runners.backends.script.wrapping import around, ours
from runners.base.imports import after_import

_TRAINERS = ("pretrain", "finetune.full", "finetune.lora", "finetune.adapter", "finetune.adapter_v2")
_NUM_LAYERS, _WIDTH, _NUM_HEADS, _MLP_WIDTH, _WINDOW = 4, 64, 4, 160, 16
_CONFIG, _WEIGHTS = "model_config.yaml", "lit_model.pth"


def prepare(stack: Stack) -> None:
    host = stack.host
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # it would call out for its latest release
    after_import("litgpt.lora")(_reveal_adapters)
    if host.is_on_cpu:
        _allow_fsdp()
    if not host.fit:
        return

    @after_import("litgpt.config")
    def hook_config(config: Any) -> None:
        @around("__post_init__", config.Config)
        def shrink(original: Callable[..., None], made: Any) -> None:
            original(made)
            if made.n_embd > _WIDTH:
                _shrink(made)
                original(made)
                sizes = f"{made.n_layer} layers of width {_WIDTH}, with random weights"
                host.note(f"litgpt asked for {made.name}, and got a miniature of it: {sizes}.")

    @after_import("litgpt.utils")
    def hook_utils(utils: Any) -> None:
        utils.auto_download_checkpoint = lambda model_name, access_token=None, **_: _miniature_checkpoint(
            host, Path(model_name), access_token
        )
        if host.asks_for_fp32:
            utils.get_default_supported_precision = lambda training: "32-true"

    for name in _TRAINERS:
        after_import(f"litgpt.{name}")(lambda trainer: _fit_trainer(stack, trainer))


def _fit_trainer(stack: Stack, trainer: Any) -> None:
    host = stack.host

    # Each trainer's `main` starts with this, and the sizes that it gets may be defaults.
    @around("validate_args", trainer)
    def fit_sizes(original: Callable[..., None], train: Any, *rest: Any) -> None:
        assert host.fit
        original(train, *rest)
        train.max_seq_length = train.max_seq_length or host.fit.length
        ours(stack.settings.in_object)(train)

    @around("main", trainer)
    def start_from_miniature(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        if initial := options.get("initial_checkpoint_dir"):
            options["initial_checkpoint_dir"] = _miniature_checkpoint(host, initial, None)
        original(*arguments, **options)


def _shrink(config: Any) -> None:
    has_wide_heads = config.head_size * config.n_head != config.n_embd
    has_groups = config.n_query_groups < config.n_head
    config.n_query_groups = min(config.n_query_groups, _NUM_HEADS // 2) if has_groups else _NUM_HEADS
    config.n_embd, config.n_head = _WIDTH, _NUM_HEADS
    config.head_size = _WIDTH // _NUM_HEADS * (2 if has_wide_heads else 1)
    if int(config.rotary_percentage * config.head_size) % 2:  # RoPE turns pairs
        config.rotary_percentage += 1 / config.head_size
    config.intermediate_size = _MLP_WIDTH
    config.moe_intermediate_size = config.moe_intermediate_size and _WIDTH
    config.sliding_window_size = config.sliding_window_size and _WINDOW
    if not config.n_expert_groups:
        config.n_expert, config.n_expert_per_token = (
            min(config.n_expert, 4),
            min(config.n_expert_per_token, 2),
        )
    # Enough layers for one of each kind, where they take turns.
    patterns = [pattern for pattern in (config.sliding_window_indices, config.rope_indices) if pattern]
    firsts = [pattern.index(kind) for pattern in patterns for kind in set(pattern)]
    config.n_layer = min(config.n_layer, 1 + max(_NUM_LAYERS - 1, config.first_k_dense_replace or 0, *firsts))


def _miniature_checkpoint(host: Host, name: Path, token: str | None) -> Path:
    """A folder as litgpt's own download and conversion leave it. Each rank draws the same one."""
    from litgpt import GPT, Config
    from litgpt.utils import extend_checkpoint_dir, save_config

    source = extend_checkpoint_dir(name)
    config = (
        Config.from_file(source / _CONFIG) if (source / _CONFIG).exists() else Config.from_name(name.name)
    )
    if not source.is_dir():
        source = Path(huggingface_hub.snapshot_download(str(name), allow_patterns="tokenizer*", token=token))
    if not any(source.glob("tokenizer*")):
        source = host.model_folder
        host.note(f"{name} has no tokenizer, so litgpt got one of bytes.")
    folder = host.job.folder / f"litgpt{host.rank}" / name.name  # its tokenizer goes by that name
    folder.mkdir(parents=True, exist_ok=True)
    for file in (*source.glob("tokenizer*"), *source.glob("generation_config.json")):
        shutil.copyfile(file, folder / file.name)
    save_config(config, folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(host.job.cell.seed)
        torch.save(GPT(config).state_dict(), folder / _WEIGHTS)
    return folder


def _reveal_adapters(lora: Any) -> None:
    """While B is zero, A has no gradient."""

    @around("reset_parameters", lora.LoRALinear)
    def draw_b(original: Callable[..., None], layer: Any) -> None:
        original(layer)
        if hasattr(layer, "lora_B"):
            nn.init.normal_(layer.lora_B, std=0.02)
            for held in (layer.lora_A, layer.lora_B):
                # On a CPU each rank draws the same shard, which would hide a mix-up.
                if isinstance(held, DTensor) and held.is_cpu:
                    shard = held.detach().to_local()
                    shard.copy_(shard.roll(held.device_mesh.get_rank(), -1))


def _allow_fsdp() -> None:
    """Fabric refuses FSDP1 on a CPU, and names its device by an index, which a CPU lacks."""

    @after_import("lightning.fabric.connector")
    def hook_connector(connector: Any) -> None:
        @around("_check_strategy_and_fallback", connector._Connector)
        def skip_check(original: Callable[..., None], made: Any) -> None:
            if not isinstance(made._strategy_flag, connector.FSDPStrategy):
                original(made)

    @around("__init__", torch.distributed.fsdp.FullyShardedDataParallel)
    def name_the_cpu(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        original(*arguments, **options | {"device_id": torch.device("cpu")})
