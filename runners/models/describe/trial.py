"""Runs a miniature once, to learn what its tree of modules does not show."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from runners.errors import Untestable
from runners.models.batch import Batch, Document, Microbatch, Row
from runners.models.hf.calls import forward_inputs, loss_inputs, main_output, reference_inputs
from runners.models.hf.config import EAGER_KERNELS, build_empty, without_noise
from runners.models.hf.module_runner import ModuleRunner, call_stem, materialize
from runners.models.hf.routers import FollowRouting, logits_and_counts
from runners.models.miniature.weights import revealing_weights
from runners.traits import Behaviour, LossCall, Traits

# No other dimension of a model is likely to have these sizes.
_ROWS = 3
_LENGTH = 7
_CPU = torch.device("cpu")
_ROUNDINGS = (torch.round, Tensor.round, Tensor.round_)


def observe_behaviour(config: PreTrainedConfig, traits: Traits, trust_remote_code: bool) -> Behaviour:
    """Runs a forward and a backward pass with random weights. Raises whatever the model raises."""
    build = partial(build_empty, without_noise(config), trust_remote_code, **EAGER_KERNELS)
    model = build().eval()
    _load_random_weights(model)
    ids = torch.randint(traits.vocab_size, (_ROWS, _LENGTH), generator=torch.Generator().manual_seed(0))
    rows = [Row(documents=[Document.labelled_from(row)]) for row in ids.tolist()]
    (microbatch,) = Batch(rows=rows).microbatches()
    names = traits.anatomy
    first_block = f"{names.blocks}.0"
    routers = {name: FollowRouting(model.get_submodule(name), traits.num_experts) for name in traits.routers}
    outputs = _record_outputs(model, [first_block, *traits.tapped_modules, *routers])
    first_inputs = []
    model.get_submodule(first_block).register_forward_pre_hook(
        lambda _block, args, kwargs: first_inputs.append(args[0] if args else kwargs.get("hidden_states")),
        with_kwargs=True,
    )
    with WatchRounding(_ROWS * _LENGTH) as rounding:
        logits = model(**forward_inputs(model, microbatch)).logits
    logits.sum().backward()
    if not (_is_by_token(first_inputs) or _is_by_token(outputs[names.embedding])):
        raise Untestable("its hidden states do not have one row for each token")
    first = outputs[first_block][0]
    untappable = [name for name in traits.tapped_modules[1:] if not _is_by_token(outputs[name])]
    behaviour = Behaviour(
        untappable=tuple(dict.fromkeys(map(names.local_name, untappable))),
        taps_first_block=_is_by_token(first_inputs),
        shows_routing=all(_shows_choice(router, outputs[name], traits) for name, router in routers.items()),
        rounds_activations=rounding.has_rounded,
        has_idle_parameters=any(weight.grad is None for weight in model.parameters() if weight.requires_grad),
        block_outputs=len(first) if isinstance(first, tuple | list) else None,
    )
    with torch.no_grad():
        try:
            model(**reference_inputs(model, microbatch))
        except TypeError as error:  # RoBERTa and its kin count their positions from the pad token's id
            raise Untestable("it does not run without positions or a pad token") from error
        is_chain = _is_chain(model, build, traits.but(behaviour=behaviour), microbatch, logits)
        return behaviour.but(is_chain=is_chain, loss_call=_loss_call(model, microbatch, logits))


def _load_random_weights(model: PreTrainedModel) -> None:
    weights = {name: values.float() for name, values in revealing_weights(model, 0)}
    # All names of a tied weight get the same Parameter, so that it stays tied.
    filled = {empty: nn.Parameter(weights[name]) for name, empty in model.named_parameters()}
    aliases = {name: filled[empty] for name, empty in model.named_parameters(remove_duplicate=False)}
    model.load_state_dict(weights | aliases, strict=False, assign=True)


def _record_outputs(model: nn.Module, names: list[str]) -> dict[str, list[Any]]:
    outputs = defaultdict(list)
    for name in set(names):
        model.get_submodule(name).register_forward_hook(
            lambda _module, _args, output, name=name: outputs[name].append(output)
        )
    return outputs


def _is_by_token(calls: list[Any]) -> bool:
    """Whether the first call's output has the tokens along its first dimensions, in their order."""
    values = main_output(calls[0]) if calls else None
    if not isinstance(values, Tensor):
        return False
    return values.shape[:2] == (_ROWS, _LENGTH) or len(values) == _ROWS * _LENGTH


def _shows_choice(router: FollowRouting, calls: list[Any], traits: Traits) -> bool:
    """Whether the router chooses once for each token, by a top-k that the reference can steer."""
    if len(calls) != 1 or router.scores is None or not isinstance(calls[0], tuple):
        return False
    logits, counts = logits_and_counts(calls[0])
    is_grouped = router.group_scores is not None and router.group_scores.shape[1] > 1
    return (
        logits.shape == (_ROWS * _LENGTH, traits.num_experts)
        and bool((counts.sum(-1) == traits.experts_per_token).all())
        and (not is_grouped or traits.groups_per_token > 0)
    )


def _is_chain(
    model: PreTrainedModel, build: Callable[[], Any], traits: Traits, microbatch: Microbatch, logits: Tensor
) -> bool:
    """Whether its modules, called one after another, give the same logits as the whole model."""
    names = traits.anatomy
    embedding = model.get_submodule(names.embedding)
    try:
        runner = ModuleRunner(build, traits, _CPU)
        stem = runner.new_stem()
        materialize(stem, _CPU)
        stem.load_state_dict(model.get_submodule(names.stack).state_dict(), strict=False)
        hidden = call_stem(stem.eval(), embedding(microbatch.input_ids), microbatch)
        for layer, block in enumerate(model.get_submodule(names.blocks)):
            hidden = runner.call_block(layer, block, hidden, microbatch)
        if names.final_norm:
            hidden = model.get_submodule(names.final_norm)(hidden)
        if traits.tied:
            return logits.equal(runner.call_tied_head(embedding, hidden, microbatch))
        return logits.equal(runner.call_head(model.get_submodule(names.head), hidden, microbatch))
    except Exception:  # the model's own code may do anything with its placeholders
        return False


def _loss_call(model: PreTrainedModel, microbatch: Microbatch, logits: Tensor) -> LossCall | None:
    """Finds out how the model must be asked for its loss, by trying each way."""

    def loss(call: LossCall, divisor: int = 1) -> float | None:
        try:
            inputs = forward_inputs(model, microbatch) | loss_inputs(call, microbatch, divisor)
            return float(model(**inputs).loss)
        except (TypeError, AttributeError):  # it takes no such argument, or returns no loss
            return None

    if loss("sum", 1) != loss("sum", 2):
        return "sum"
    plain = F.cross_entropy(logits.flatten(0, 1), microbatch.labels.flatten()).item()
    shifted = loss("mean_of_shifted")
    if shifted is None:
        return None
    return "mean_of_shifted" if abs(shifted - plain) < 1e-5 * plain else "mean"


class WatchRounding(TorchFunctionMode):
    """Notices fake quantisation of activations, which are the tensors whose size `num_tokens` divides."""

    def __init__(self, num_tokens: int) -> None:
        super().__init__()
        self._num_tokens = num_tokens
        self.has_rounded = False

    def __torch_function__(self, function: Callable, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_floating_point() and result.numel():
            is_rounding = function in _ROUNDINGS or result.element_size() == 1  # a cast to fp8
            self.has_rounded |= is_rounding and result.numel() % self._num_tokens == 0
        return result
