"""Megatron's process groups, config and layer spec for a cell."""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.fusions import fused_bias_geglu
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from runners.backends.megatron import internals
from runners.backends.megatron.cpu import redirect_cuda_to_cpu
from runners.backends.megatron.model.hybrid import hybrid_settings, squared_relu
from runners.backends.megatron.settings import translate
from runners.backends.megatron.settings.recipe import Schedule
from runners.backends.megatron.settings.rope import main_rope, yarn_settings
from runners.backends.protocol import Setup
from runners.errors import unknown
from runners.layout import Layout
from runners.traits import Traits

ACTIVATION_FUNCTIONS = {
    "silu": F.silu,
    "relu": F.relu,
    "squared_relu": squared_relu,
    "gelu": F.gelu,
    "tanh_gelu": partial(F.gelu, approximate="tanh"),
    "quick_gelu": getattr(fused_bias_geglu, "quick_gelu", None),
}


@dataclass(frozen=True)
class Options:
    """A backend file's options, sorted by which of Megatron's configs takes them."""

    transformer: dict[str, Any]
    model: dict[str, Any]
    ddp: dict[str, Any]
    optimizer: dict[str, Any]
    schedule: dict[str, Any]

    @property
    def for_training(self) -> set[str]:
        return {*self.ddp, *self.optimizer, *self.schedule}


def _names_by_config() -> tuple[set[str], ...]:
    configs = MLATransformerConfig, DistributedDataParallelConfig, OptimizerConfig
    transformer, ddp, optimizer = ({field.name for field in dataclasses.fields(config)} for config in configs)
    model = set(inspect.signature(GPTModel).parameters) - {"config", "transformer_layer_spec"}
    transformer -= model  # the latent attention's config repeats two of GPTModel's arguments
    return transformer, model, ddp, optimizer, set(Schedule.model_fields)


def option_names() -> set[str]:
    return set().union(*_names_by_config())


def sort_options(options: Mapping[str, Any]) -> Options:
    known = option_names()
    if strangers := options.keys() - known:
        raise unknown("Megatron option", min(strangers), known)
    values = dict(options)
    if isinstance(activation := values.get("activation_func"), str):
        if activation not in ACTIVATION_FUNCTIONS:
            raise unknown("activation_func", activation, ACTIVATION_FUNCTIONS)
        values["activation_func"] = ACTIVATION_FUNCTIONS[activation]
    return Options(*({name: values[name] for name in names & values.keys()} for names in _names_by_config()))


def start_megatron(setup: Setup, layout: Layout) -> None:
    if setup.device.type == "cpu":
        redirect_cuda_to_cpu()
    internals.define_missing_router_gemm()
    internals.recompute_norms_without_fp8()
    sizes = layout_settings(setup.traits, layout)
    del sizes["sequence_parallel"]
    # The driver enforces the real timeout.
    parallel_state.initialize_model_parallel(**sizes, distributed_timeout_minutes=24 * 60)
    tensor_parallel.model_parallel_cuda_manual_seed(setup.cell.seed)


def parallel_settings(setup: Setup, layout: Layout) -> dict[str, Any]:
    """The fields of Megatron's ModelParallelConfig."""
    settings = layout_settings(setup.traits, layout) | dtype_settings(setup.dtype)
    return settings | {"use_cpu_initialization": setup.device.type == "cpu"}


def layout_settings(traits: Traits, layout: Layout) -> dict[str, Any]:
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vp if layout.vp > 1 else None,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": translate.expert_tp(traits, layout.tp),
        "sequence_parallel": layout.sp,
    }


def dtype_settings(dtype: torch.dtype) -> dict[str, Any]:
    switches = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    return {"params_dtype": dtype, "pipeline_dtype": dtype, **switches}


def send_settings(layout: Layout, given: Mapping[str, Any]) -> dict[str, bool]:
    """As Megatron-LM sends under vp. megatron-core's default batches the sends, which is wrong at pp2."""
    if layout.vp == 1 or "batch_p2p_comm" in given:
        return {}
    overlaps = given.get("overlap_p2p_comm", True)
    return {"overlap_p2p_comm": overlaps, "batch_p2p_comm": not overlaps}


def transformer_config(setup: Setup, layout: Layout, options: Options) -> TransformerConfig:
    balances = setup.cell.objective.balances
    given = options.transformer
    settings = {
        **translate.transformer_settings(setup.traits),
        **parallel_settings(setup, layout),
        **send_settings(layout, given),
        "activation_func": ACTIVATION_FUNCTIONS[translate.activation_name(setup.traits)],
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "moe_router_load_balancing_type": "aux_loss" if balances or "moe_aux_loss_coeff" in given else "none",
        "moe_aux_loss_coeff": setup.cell.objective.balancing_coefficient if balances else 0.0,
        # Initialisation is costly on a CPU, where every rank builds each whole matrix. Training cannot skip
        # it, because it also sets the `tensor_model_parallel` marks that the gradient norm relies on.
        "perform_initialization": setup.trains or setup.device.type != "cpu",
    }
    if setup.traits.moe_layers:
        # Under tp, the "alltoall" dispatcher all-gathers tensors of unequal sizes, which gloo cannot do.
        settings["moe_token_dispatcher_type"] = "allgather" if layout.tp > 1 else "alltoall"
    num_stages = layout.pp * layout.vp
    if setup.traits.num_layers % num_stages:
        stages = _uneven_stages(setup.traits.num_layers, num_stages)
        stages[-1][-1:] = [*("mtp" for _ in setup.traits.prediction_layers), "loss"]
        settings["pipeline_model_parallel_layout"] = stages
    if translate.is_hybrid(setup.traits):
        settings |= hybrid_settings(setup, num_stages)
    elif setup.traits.recurrent_layers and not internals.has_delta_net_kernels(setup.device):
        settings["deterministic_mode"] = True  # which selects the delta net's own path in torch
        if hasattr(TransformerConfig, "gdn_kernel_backend"):  # in later releases, this does
            settings["gdn_kernel_backend"] = "torch"
    if translate.is_latent(setup.traits):
        rope = {
            name: options.model[name] for name in options.model.keys() & {"rotary_base", "rotary_percent"}
        }
        return MLATransformerConfig(**settings | rope | options.transformer)
    config = TransformerConfig(**settings | options.transformer)
    # GPTModel reads these from its config, which declares no such fields.
    for name, value in yarn_settings(main_rope(setup.traits), setup.traits, is_latent=False).items():
        setattr(config, f"yarn_{name}", value)
    return config


def _uneven_stages(num_layers: int, num_stages: int) -> list[list[str]]:
    sizes = [num_layers // num_stages + (stage < num_layers % num_stages) for stage in range(num_stages)]
    stages = [["decoder"] * size for size in sizes]
    return [["embedding", *stages[0]], *stages[1:-1], [*stages[-1], "loss"]]


def gpt_model_arguments(setup: Setup, layout: Layout, options: Options) -> dict[str, Any]:
    padded_vocab_size = setup.traits.vocab_size + -setup.traits.vocab_size % layout.tp
    return {**translate.model_settings(setup.traits), "vocab_size": padded_vocab_size, **options.model}
