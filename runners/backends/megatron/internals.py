"""Every use of a name that megatron-core keeps private, each with its reason. (`cpu.py` has its own.)"""

import copy
import importlib.util
import inspect
import multiprocessing
import sys
import typing
from collections.abc import Callable
from functools import cache, partial, partialmethod
from typing import Any

import torch
from megatron import core
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import p2p_communication
from megatron.core.tensor_parallel import random
from megatron.core.transformer import multi_latent_attention, multi_token_prediction
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from packaging.version import Version
from torch import Tensor, nn


def is_at_least(release: str) -> bool:
    return Version(core.__version__).release >= Version(release).release


def _lacks_transformer_engine() -> bool:
    return not importlib.util.find_spec("transformer_engine")


def define_missing_router_gemm() -> None:
    """Define `moe_utils.te_general_gemm` as None if it is missing.

    megatron-core 0.16.1 imports it only with Transformer Engine, but `RouterGatingLinearFunction` always
    reads it.
    """
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None


@cache
def recompute_norms_without_fp8() -> None:
    """Let `recompute_modules: [layernorm]` run without Transformer Engine.

    `CheckpointWithoutOutput` takes its default of `fp8=False` for true, and then calls that engine.
    """
    if not getattr(random, "HAVE_TE", True) and hasattr(random, "CheckpointWithoutOutput"):
        checkpoint = random.CheckpointWithoutOutput
        checkpoint.__init__ = partialmethod(checkpoint.__init__, fp8=None)


def prepare_latent_attention() -> None:
    """Let the latent attention run without Transformer Engine.

    megatron-core 0.16.1 takes mocks of its layers for real ones. 0.21.0 asks whether each tensor is a
    `QuantizedTensor`, which it has set to None.
    """
    if _lacks_transformer_engine():
        multi_latent_attention.HAVE_TE = False
        multi_latent_attention.QuantizedTensor = ()  # nothing is an instance of that


def prepare_prediction_head() -> None:
    """Let the prediction head be built without Transformer Engine.

    megatron-core 0.21.0 asks whether its layers are of two classes, which are then mocks.
    """
    if _lacks_transformer_engine():
        multi_token_prediction.is_inference_column_parallel_linear = lambda _module: False


class LatentAttentionAsSpecified(multi_latent_attention.MLASelfAttention):
    """Builds the layers that its spec names, as 0.16.1 does.

    Where the query has no latent, 0.21.0 insists on a query projection with a norm fused in, which only
    Transformer Engine has and DeepSeek-V2-Lite has not.
    """

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        return vars(submodules)


def drop_yarn_scale(attention: nn.Module) -> None:
    """0.16.1 reads YaRN's scale from a config that all layers share. 0.21.0 keeps it from the build."""
    attention.config = copy.copy(attention.config)
    vars(attention.config).pop("yarn_rotary_scaling_factor", None)
    attention._yarn_concentration_factor = 1.0


def has_delta_net_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("fla") is not None


def delta_net_module() -> Any:
    """Megatron's gated delta net refuses to be built without flash-linear-attention.

    Yet under `deterministic_mode` it takes only an L2 norm from that package, so one in torch is supplied.
    """
    module: Any = importlib.import_module("megatron.core.ssm.gated_delta_net")
    reader = getattr(module, "common", module)  # megatron-core 0.21 has made a package of it
    if not reader.HAVE_FLA or not torch.cuda.is_available():
        reader.HAVE_FLA = True
        reader.l2norm = _l2norm
    return module


def _l2norm(values: Tensor) -> Tensor:
    wide = values.float()
    return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6)).type_as(values)


def keep_router_biases_in_fp32(model: nn.Module) -> None:
    """`Float16Module` casts them too. A router undoes that only when it runs or loads, which is too late."""
    for module in model.modules():
        if getattr(module, "expert_bias", None) is not None:
            module._maintain_float32_expert_bias()


@cache
def count_for_bias_under_padding() -> None:
    """Let a router with a bias take a padding mask.

    Before 0.21, `_apply_expert_bias` lays the mask along the experts and not along the tokens, and raises.
    """
    if is_at_least("0.21") or not is_at_least("0.16"):
        return
    count = TopKRouter._apply_expert_bias

    def count_with_column(router: Any, chosen: Tensor, padding_mask: Tensor | None = None) -> None:
        if padding_mask is not None:
            chosen = chosen & ~padding_mask.view(-1, 1)
        count(router, chosen)

    TopKRouter._apply_expert_bias = count_with_column


@cache
def muon_builder() -> Callable[..., Any]:
    """Megatron's function that builds Muon, fitted to emerging-optimizers 0.3, its one release on PyPI.

    That release is written for Python 3.12, and has renamed two keywords that megatron-core 0.16 passes.
    """
    if not hasattr(typing, "override"):
        vars(typing)["override"] = lambda method: method
    module: Any = importlib.import_module("megatron.core.optimizer.muon")
    if getattr(module, "HAVE_EMERGING_OPTIMIZERS", False) and hasattr(module, "newton_schulz_tp"):
        base = module.OrthogonalizedOptimizer
        base.__init__ = _renaming(base.__init__, "use_nesterov", "nesterov")
        module.newton_schulz_tp = _renaming(module.newton_schulz_tp, "mode", "tp_mode")
    builder: Callable[..., Any] = module.get_megatron_muon_optimizer
    return builder


def _renaming(function: Callable[..., Any], old: str, new: str) -> Callable[..., Any]:
    if new not in inspect.signature(function).parameters:
        return function

    def call(*arguments: Any, **options: Any) -> Any:
        return function(*arguments, **{new if key == old else key: value for key, value in options.items()})

    return call


def fork_checkpoint_queue() -> None:
    """Create the checkpoint writer's results queue with fork, before Megatron creates it with spawn.

    In megatron-core 0.16.1, `_get_write_results_queue` spawns a new interpreter on each rank just to hold the
    queue, and that interpreter imports Megatron all over again.
    """
    # megatron-core 0.21 no longer has this module, so it is looked up and not imported.
    writer: Any = sys.modules.get("megatron.core.dist_checkpointing.strategies.filesystem_async")
    if getattr(writer, "_results_queue", False) is None and not hasattr(writer, "get_write_results_queue"):
        writer._results_queue = multiprocessing.get_context("fork").Manager().Queue()


def owned_range(optimizer: Any, parameter: nn.Parameter) -> tuple[int, int]:
    """The flat range of a parameter that the distributed optimizer gave to this rank."""
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        if parameter in getattr(part, "model_param_gbuf_map", ()):
            owned = part._get_model_param_range_map(parameter)["param"]
            return owned.start, owned.end
    return 0, 0


def prepare_for_load(optimizer: Any) -> None:
    """Work around the errors that Megatron raises when it loads the state of torch's Adam or SGD.

    `DistributedOptimizer.sharded_state_dict` fails while Adam has no state, so a step on zero gradients makes
    it. In 0.16.1, `_set_main_param_and_optimizer_states` also expects `step` among each parameter's loaded
    tensors, though `step` is restored from the parameter groups, so the restored value is passed in.
    """
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        if isinstance(part, DistributedOptimizer) and isinstance(part.optimizer, torch.optim.Adam):
            for group in part.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = torch.zeros_like(parameter)
            part.optimizer.step()
            part.optimizer.zero_grad()
            part._set_main_param_and_optimizer_states = partial(_set_state_keeping_step, part)
        # Before a load, Megatron calls `init_state_fn` to create the state, but for SGD it leaves that None.
        if getattr(part, "init_state_fn", False) is None:
            part.init_state_fn = _create_momenta


def _create_momenta(sgd: Any, _config: Any = None) -> None:
    for group in sgd.param_groups:
        for parameter in group["params"]:
            if group["momentum"]:
                sgd.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


def _set_state_keeping_step(part: Any, parameter: nn.Parameter, tensors: dict[str, Any]) -> None:
    step = next(iter(part.optimizer.state.values()))["step"]
    type(part)._set_main_param_and_optimizer_states(part, parameter, {"step": step, **tensors})


def unshare_adam_steps() -> None:
    """A patch that gives each parameter its own Adam step counter after a load.

    `DistributedOptimizer.load_state_dict` gives all parameters the same `step` tensor, so torch's Adam
    advances it once per parameter in every step.
    """
    load = DistributedOptimizer.load_state_dict

    def load_and_unshare(optimizer: Any, state: Any) -> None:
        load(optimizer, state)
        for of_parameter in optimizer.optimizer.state.values():
            of_parameter["step"] = of_parameter["step"].clone()

    DistributedOptimizer.load_state_dict = load_and_unshare


@cache  # a rank calls it for each of its chunks
def send_activations_first() -> None:
    """A patch that makes a batch of sends arrive in the order in which the peer receives.

    `_batched_p2p_ops` sends the gradient first, but receives the activation first. That matters at pp2, where
    both go to one peer.
    """
    exchange = p2p_communication._batched_p2p_ops

    def in_order(*, tensor_send_prev: Any, tensor_send_next: Any, **rest: Any) -> Any:
        if rest["prev_pipeline_rank"] == rest["next_pipeline_rank"]:
            tensor_send_prev, tensor_send_next = tensor_send_next, tensor_send_prev
        return exchange(tensor_send_prev=tensor_send_prev, tensor_send_next=tensor_send_next, **rest)

    p2p_communication._batched_p2p_ops = in_order


@cache
def keep_outputs_until_sent() -> None:
    """A patch that keeps an activation's memory for as long as its overlapped send needs it.

    `deallocate_output_tensor` replaces the tensor's `data` once `_p2p_ops` has started the send. An alias
    that only the send holds keeps the old memory.
    """
    exchange = p2p_communication._p2p_ops

    def with_alias(*, tensor_send_next: Tensor | None, **rest: Any) -> Any:
        alias = None if tensor_send_next is None else tensor_send_next.detach()
        return exchange(tensor_send_next=alias, **rest)

    p2p_communication._p2p_ops = with_alias
