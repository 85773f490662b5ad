"""Taps the modules of a transformers model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runners.models.hf.calls import main_output
from runners.models.hf.routers import logits_and_counts
from runners.observe.pieces import Kind
from runners.observe.sink import Sink
from runners.observe.taps import Emit, Taps
from runners.traits import Traits, Vision


def emit_hf_layer(name: str) -> Emit:
    def emit(sink: Sink, output: Any, tokens: Tensor) -> None:
        sink.layer(name, main_output(output).reshape(*tokens.shape, -1), tokens)

    return emit


def tap_hf_modules(
    taps: Taps,
    modules: Mapping[str, nn.Module],
    traits: Traits,
    emitter: Callable[[str], Emit] = emit_hf_layer,
) -> None:
    """Records the layers' outputs and the routing, for those `modules` that this rank holds."""
    embedding, *outputs = traits.tapped_modules
    first_block = traits.anatomy.inside(0, None)
    # The embedding is recorded as the first block's input, so that it includes positions and any scaling.
    if not traits.behaviour.taps_first_block:
        outputs.append(embedding)
    elif first_block in modules:
        taps.on_input(modules[first_block], Kind.LAYER, emitter(embedding))
    for name in outputs:
        if name in modules:
            taps.on_output(modules[name], Kind.LAYER, emitter(name))
    for name in traits.routers:
        if name in modules:
            taps.on_output(modules[name], Kind.ROUTING, _emit_routing(name))
    if traits.vision:
        _tap_tower(taps, modules, traits.vision, modules[embedding])


def _tap_tower(taps: Taps, modules: Mapping[str, nn.Module], vision: Vision, embedding: nn.Module) -> None:
    """Each token of a picture stands for an equal run of its patches, whose outputs make up its row."""
    looked_up = torch.empty(0)

    def see_ids(_embedding: nn.Module, arguments: tuple[Any, ...]) -> None:
        nonlocal looked_up
        if arguments[0].ndim == 2:
            looked_up = arguments[0]

    def emitter(name: str) -> Emit:
        def emit(sink: Sink, output: Any, tokens: Tensor) -> None:
            # There are none where the tower runs on a blank picture, only to keep the ranks in step.
            if (is_picture := looked_up == vision.token).any():
                own = tokens[is_picture.to(tokens.device)]
                sink.layer(name, main_output(output).reshape(len(own), -1), own)

        return emit

    embedding.register_forward_pre_hook(see_ids)
    for name in vision.tapped_modules:
        if name in modules:
            taps.on_output(modules[name], Kind.LAYER, emitter(name))


def _emit_routing(name: str) -> Emit:
    def emit(sink: Sink, output: Any, tokens: Tensor) -> None:
        logits, counts = logits_and_counts(output)
        sink.routing(name, counts.view(*tokens.shape, -1), tokens)
        sink.by_token(Kind.ROUTER_LOGITS, name, logits.view(*tokens.shape, -1), tokens)

    return emit
