"""What Megatron's routers need when they count tokens, for a loss or for their bias."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.moe import moe_utils
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor, nn

from runners.backends.protocol import Setup
from runners.errors import UsageError
from runners.models.batch import Microbatch
from runners.models.training.router_weights import best_scores_name
from runners.observe.pieces import Kind
from runners.observe.sink import Sink
from runners.observe.taps import Taps, match_taps
from runners.traits import Traits


@contextmanager
def without_padding(setup: Setup, model: nn.Module, microbatch: Microbatch) -> Iterator[dict[str, Any]]:
    """Keep padding out of the routers' counts. Yields the keyword arguments for one call of the model."""
    objective, is_padding = setup.cell.objective, microbatch.tokens < 0
    has_padding = bool(is_padding.any())
    if objective.routers.global_balancing:  # a rank with no mask takes the others to have no padding
        has_padding = setup.batch.num_tokens < is_padding.numel() * setup.num_microbatches * setup.layout.dp
    if not (
        (objective.has_router_loss or setup.cell.recipe.router_bias_rate) and model.training and has_padding
    ):
        yield {}
        return
    is_empty = bool(is_padding.all())
    takes_mask = "padding_mask" in inspect.signature(GPTModel.forward).parameters
    if not (takes_mask or is_empty):
        raise UsageError("This megatron-core counts padding in its balancing loss. Use input=full, or 0.16.")
    if is_empty and objective.routers.global_balancing:
        raise UsageError(
            "A microbatch has no rows, and global_aux_loss needs every rank in each. "
            "Choose a batch_size= that dp times microbatches= divides."
        )
    # Under sequence parallelism, `GPTModel` cuts the mask only on the stage that has the embedding.
    if setup.layout.sp and not get_attr_wrapped_model(model, "pre_process"):
        is_padding = is_padding.chunk(setup.layout.tp, 1)[parallel_state.get_tensor_model_parallel_rank()]
    # With no tokens, the routers would divide by zero. In evaluation mode they add no loss.
    model.train(not is_empty)
    yield {"padding_mask": is_padding} if takes_mask else {}
    model.train()


def tap_best_scores(modules: Mapping[str, nn.Module], traits: Traits, taps: Taps) -> None:
    """Record the experts that a balancing loss counts, where those are not the ones that a token goes to."""
    pattern = {"decoder.layers.*.mlp.router": f"{traits.anatomy.blocks}.*.{traits.anatomy.router}"}
    for name, hf_name in match_taps(pattern, modules).items():
        _tap_router(modules[name], best_scores_name(hf_name), taps)


def _tap_router(router: Any, name: str, taps: Taps) -> None:
    gating = router.gating
    logits: Tensor  # [sequence, rows, experts]

    def keep_logits(hidden: Tensor) -> Tensor:
        nonlocal logits
        output = gating(hidden)
        logits = output.detach()
        return output

    def emit(sink: Sink, _output: Any, tokens: Tensor) -> None:
        if not router.training:
            return
        # Megatron works these out only with gradients on, which under recomputation is not in this pass.
        best, _ = moe_utils.compute_routing_scores_for_aux_loss(
            logits.flatten(0, 1), router.topk, router.score_function
        )
        parts = tokens.t().split(len(logits))  # several under sequence parallelism
        own = parts[parallel_state.get_tensor_model_parallel_rank() % len(parts)]
        sink.routing(name, best.view(logits.shape), own)

    router.gating = keep_logits
    taps.on_output(router, Kind.ROUTING, emit)
