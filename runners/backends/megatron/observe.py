"""Masks, taps and the loss for Megatron's layers, under Megatron's schedule or DeepSpeed's pipeline."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from runners.models.batch import IGNORED, Microbatch, visible_positions
from runners.observe.pieces import Kind
from runners.observe.sink import Sink
from runners.observe.taps import Taps, match_taps
from runners.parameters import Role
from runners.traits import Traits

# As GPTModel names them, and then as MambaModel does.
_FINAL_NORMS = ("decoder.final_layernorm", "decoder.final_norm")
_MODULES_BY_ROLE = {Role.ATTENTION: ("self_attention", "mixer"), Role.MLP: ("mlp",)}


def blocked_positions(microbatch: Microbatch) -> Tensor | None:
    """The attention mask, True where attention is blocked, or None if a causal mask is enough.

    A mask replaces Megatron's own causal one, so it is passed only for packed or left-padded rows.
    """
    starts_document = (microbatch.position_ids == 0) & (microbatch.tokens >= 0)
    return ~visible_positions(microbatch.position_ids) if starts_document[:, 1:].any() else None


def globally_named(chunk: nn.Module) -> dict[str, nn.Module]:
    """A stage numbers its layers from 0; taps need the numbers that they have in the whole model."""
    modules = {
        name: module for name, module in chunk.named_modules() if not name.startswith("decoder.layers.")
    }
    for layer in getattr(getattr(chunk, "decoder", None), "layers", ()):
        modules |= dict(layer.named_modules(prefix=f"decoder.layers.{layer.layer_number - 1}"))
    return modules


def tap_modules(
    modules: Mapping[str, nn.Module], traits: Traits, taps: Taps, theirs: Mapping[str, str]
) -> None:
    """`modules` are named as in a GPTModel that holds every layer. `theirs` are a backend file's own taps."""
    names = traits.anatomy
    standard = {"embedding": names.embedding, **dict.fromkeys(_FINAL_NORMS, str(names.final_norm))}
    for layer, parts in enumerate(names.parts):
        for part, role in parts.items():
            for module in _MODULES_BY_ROLE[role]:
                standard[f"decoder.layers.{layer}.{module}"] = names.inside(layer, part)
    ours = {name: hf for name, hf in standard.items() if name in modules and hf not in theirs.values()}
    for name, hf_name in [*ours.items(), *theirs.items()]:
        taps.on_output(modules[name], Kind.LAYER, partial(_emit_layer, hf_name))
    routers = {"decoder.layers.*.mlp.router": f"{names.blocks}.*.{names.router}"}
    for name, hf_name in match_taps(routers, modules).items():
        taps.on_output(modules[name], Kind.ROUTING, partial(_emit_routing, hf_name))


def _emit_layer(name: str, sink: Sink, output: Any, tokens: Tensor) -> None:
    # Megatron's attention and MLP return (output, bias), and leave adding the bias to the next kernel.
    values, bias = output[:2] if isinstance(output, tuple) else (output, None)
    values = values if bias is None else values + bias
    sink.layer(name, values, _local_tokens(tokens, len(values)))


def _emit_routing(name: str, sink: Sink, output: Any, tokens: Tensor) -> None:
    chosen = output[1].view(-1, len(tokens), output[1].shape[-1])
    sink.routing(name, chosen, _local_tokens(tokens, len(chosen)))


def _local_tokens(tokens: Tensor, length: int) -> Tensor:
    """The token indices as [sequence, batch], cut to this rank's part under sequence parallelism."""
    first = 0 if length == tokens.shape[1] else length * parallel_state.get_tensor_model_parallel_rank()
    return tokens.t()[first : first + length]


def first_vocab_column(logits: Tensor, vocab_size: int) -> int:
    is_split = logits.shape[-1] < vocab_size
    return logits.shape[-1] * parallel_state.get_tensor_model_parallel_rank() if is_split else 0


def report_logits(logits: Tensor, microbatch: Microbatch, vocab_size: int, sink: Sink) -> None:
    first = first_vocab_column(logits, vocab_size)
    sink.logits(logits[..., : max(0, vocab_size - first)], microbatch.tokens, first)


def without_padded_vocabulary(logits: Tensor, vocab_size: int) -> Tensor:
    """Mask the columns that pad the vocabulary, which Megatron's cross entropy would treat as real tokens."""
    columns = first_vocab_column(logits, vocab_size) + torch.arange(logits.shape[-1], device=logits.device)
    return logits.float().masked_fill(columns >= vocab_size, -1e9)


def report_and_sum(losses: Tensor, microbatch: Microbatch, sink: Sink) -> Tensor:
    sink.token_losses(losses, microbatch.labelled_tokens)
    return losses[microbatch.labels != IGNORED].sum()
