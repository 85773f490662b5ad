"""Takes out the flags of an `options_file` that the installed Megatron cannot act on in this cell."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runners.backends.megatron.flags import names
from runners.backends.megatron.model.config import option_names
from runners.backends.megatron.settings.idle import idle_rules
from runners.backends.options.file_checks import list_idle, spellings
from runners.backends.protocol import Setup
from runners.backends.rules.idle import Rule
from runners.errors import unknown

_TRANSFORMER_ENGINE = """
    apply_rope_fusion fused_single_qkv_rope moe_permute_fusion moe_router_fusion moe_grouped_gemm
    delay_wgrad_compute cpu_offloading fine_grained_activation_offloading offload_modules persist_layer_norm
    gradient_accumulation_fusion use_precision_aware_optimizer main_*_dtype exp_avg_*dtype
"""
_GPU = (
    "moe_enable_deepep moe_flex_* nccl_ub optimizer_cpu_offload optimizer_offload_* overlap_cpu_optimizer_*"
)


def without_idle_flags(setup: Setup, use_transformer_engine: bool) -> Setup:
    if not spellings(setup):
        return setup
    _refuse_unknown(setup)
    options = dict(setup.options)
    # Taking one out can leave another idle.
    while idle := list_idle(setup, options, _rules(setup, options, use_transformer_engine)):
        options = {name: value for name, value in options.items() if name not in idle}
    return replace(setup, cell=setup.cell.but(backend=setup.cell.backend.but(options=options)))


def _refuse_unknown(setup: Setup) -> None:
    known = option_names()
    for name, flag in spellings(setup).items():
        if name not in known:
            choices = {
                *known,
                *names.SET_ASIDE,
                *names.RENAMED,
                *names.OPPOSITES,
                *names.SWITCHES,
                *names.READ,
            }
            if flag.startswith("--"):
                choices = {f"--{choice.replace('_', '-')}" for choice in choices}
            hint = "If it is right, it is one that the cell cannot apply: take it out of options_file."
            raise unknown("Megatron-LM flag", flag, choices, hint)


def _rules(setup: Setup, options: Mapping[str, Any], use_transformer_engine: bool) -> list[Rule]:
    get, is_local, on_cpu = options.get, not use_transformer_engine, setup.device.type == "cpu"
    needs_engine, dispatcher = "only the layers of megatron_te use it", get("moe_token_dispatcher_type")
    layers = "local" if is_local else "transformer_engine"
    file = setup.cell.backend.options_file
    unapplied = file.reading.unapplied if file else {}
    return [
        *idle_rules(setup.cell, options, use_transformer_engine, on_cpu),
        ("transformer_impl", get("transformer_impl") != layers, f"the backend builds the {layers} layers"),
        ("attention_backend", is_local and get("attention_backend") not in ("auto", "local"), needs_engine),
        ("cross_entropy_fusion_impl", is_local and get("cross_entropy_fusion_impl") == "te", needs_engine),
        (_TRANSFORMER_ENGINE, is_local, needs_engine),
        *((name, True, option.reason) for name, option in unapplied.items()),
        ("mtp_*", True, "the model has no layers that predict further tokens"),
        (_GPU, on_cpu, "it needs a GPU"),
        ("moe_token_dispatcher_type", on_cpu and dispatcher == "flex", "it needs a GPU"),
        (
            "moe_token_dispatcher_type",
            on_cpu and dispatcher == "alltoall" and setup.cell.layout.tp > 1,
            "under tp it needs a GPU",
        ),
    ]
