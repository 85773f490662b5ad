"""Runs a miniature once, to learn what its tree of modules does not show."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from runners.errors import Untestable
from runners.models.batch import Batch, Document, Microbatch, Row
from runners.models.describe.rounding import WatchRounding
from runners.models.hf.calls import forward_inputs, loss_inputs, reference_inputs
from runners.models.hf.config import EAGER_KERNELS, build_empty, without_noise
from runners.models.hf.module_runner import ModuleRunner, call_stem, materialize
from runners.models.hf.routers import FollowRouting, logits_and_counts
from runners.models.miniature.weights import revealing_weights
from runners.traits import Behaviour, LossCall, Traits

_ROWS, _LENGTH = 3, 7  # no other dimension of a model is likely to have these sizes
_CPU = torch.device("cpu")


def observe_behaviour(config: PreTrainedConfig, traits: Traits, trust_remote_code: bool) -> Behaviour:
    """Raises whatever the model raises, if it does not run."""
    build = partial(build_empty, without_noise(config), trust_remote_code, **EAGER_KERNELS)
    model, microbatch = build(), _microbatch(traits.vocab_size)
    _fill(model.eval())
    names = traits.anatomy
    first_block = f"{names.blocks}.0"
    routers = {name: FollowRouting(model.get_submodule(name), traits.num_experts) for name in traits.routers}
    outputs, first_inputs = _record_outputs(model, [first_block, *traits.tapped_modules, *routers]), []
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
    behaviour = Behaviour(
        untappable=tuple(
            dict.fromkeys(
                names.local_name(name)
                for name in traits.tapped_modules[1:]
                if not _is_by_token(outputs[name])
            )
        ),
        taps_first_block=_is_by_token(first_inputs),
        shows_routing=all(_shows_choice(router, outputs[name], traits) for name, router in routers.items()),
        rounds_activations=rounding.has_rounded,
        has_idle_parameters=any(each.grad is None for each in model.parameters() if each.requires_grad),
        block_outputs=len(first) if isinstance(first, tuple | list) else None,
    )
    with torch.no_grad():
        _require_run_from_ids(model, microbatch)
        is_chain = _is_chain(model, build, traits.but(behaviour=behaviour), microbatch, logits)
        return behaviour.but(is_chain=is_chain, loss_call=_loss_call(model, microbatch, logits))


def _fill(model: PreTrainedModel) -> None:
    weights = {name: each.float() for name, each in revealing_weights(model, 0)}
    shared = {each: nn.Parameter(weights[name]) for name, each in model.named_parameters()}
    aliases = {name: shared[each] for name, each in model.named_parameters(remove_duplicate=False)}
    model.load_state_dict(weights | aliases, strict=False, assign=True)


def _require_run_from_ids(model: PreTrainedModel, microbatch: Microbatch) -> None:
    try:
        model(**reference_inputs(model, microbatch))
    except TypeError as error:
        # RoBERTa and its kin count their positions from the pad token's id.
        raise Untestable("it does not run without positions or a pad token") from error


def _microbatch(vocab_size: int) -> Microbatch:
    ids = torch.randint(vocab_size, (_ROWS, _LENGTH), generator=torch.Generator().manual_seed(0)).tolist()
    rows = tuple(Row(documents=(Document.labelled_from(row),)) for row in ids)
    return Batch(rows=rows).microbatches()[0]


def _record_outputs(model: nn.Module, names: list[str]) -> dict[str, list[Any]]:
    outputs = defaultdict(list)
    for name in set(names):
        model.get_submodule(name).register_forward_hook(
            lambda _module, _args, output, name=name: outputs[name].append(output)
        )
    return outputs


def _is_by_token(calls: list[Any]) -> bool:
    """Whether the first call's output has the tokens along its first dimensions, in their order."""
    values = calls[0] if calls else None
    values = values[0] if isinstance(values, tuple | list) else values
    return isinstance(values, Tensor) and (
        values.shape[:2] == (_ROWS, _LENGTH) or len(values) == _ROWS * _LENGTH
    )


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
        frame = ModuleRunner(build, traits, _CPU)
        materialize(stem := frame.new_stem(), _CPU)
        stem.load_state_dict(model.get_submodule(names.stack).state_dict(), strict=False)
        hidden = call_stem(stem.eval(), embedding(microbatch.input_ids), microbatch)
        for layer, block in enumerate(model.get_submodule(names.blocks)):
            hidden = frame.call_block(layer, block, hidden, microbatch)
        hidden = model.get_submodule(names.final_norm)(hidden) if names.final_norm else hidden
        if traits.tied:
            return logits.equal(frame.call_tied_head(embedding, hidden, microbatch))
        return logits.equal(frame.call_head(model.get_submodule(names.head), hidden, microbatch))
    except Exception:  # the model's own code may do anything with its placeholders
        return False


def _loss_call(model: PreTrainedModel, microbatch: Microbatch, logits: Tensor) -> LossCall | None:
    def loss(call: LossCall, divisor: int = 1) -> float | None:
        try:
            return float(
                model(**forward_inputs(model, microbatch), **loss_inputs(call, microbatch, divisor)).loss
            )
        except (TypeError, AttributeError):  # it takes no such argument, or returns no loss
            return None

    if loss("sum", 1) != loss("sum", 2):
        return "sum"
    plain = F.cross_entropy(logits.flatten(0, 1), microbatch.labels.flatten()).item()
    if (shifted := loss("mean_of_shifted")) is None:
        return None
    return "mean_of_shifted" if abs(shifted - plain) < 1e-5 * plain else "mean"
