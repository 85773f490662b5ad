"""Loads a Hugging Face model, taps it and takes its loss, for every backend that runs its layers."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from runners.backends.hf.fp8 import RECIPE_OPTION, convert_to_fp8
from runners.backends.hf.options import KERNEL_OPTIONS, apply_options
from runners.backends.hf.spec import loader_dequantizes
from runners.backends.hooks.patches import refuse_options_with_build
from runners.backends.protocol import Setup
from runners.models.batch import IGNORED, Microbatch
from runners.models.checkpoint.pretrained import load_pretrained
from runners.models.hf.calls import divided_loss, forward_inputs, loss_inputs
from runners.models.hf.taps import emit_hf_layer, tap_hf_modules
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink
from runners.observe.taps import Taps


def configure(setup: Setup, options: Mapping[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """Return a copy of the config with the options applied, and the loading arguments that choose kernels."""
    config = copy.deepcopy(setup.config)
    kernels = {"attn_implementation": "sdpa" if setup.traits.has_sdpa else "eager"}
    apply_options(setup, config, options)
    return config, kernels | {name: options[name] for name in KERNEL_OPTIONS if name in options}


def load_model(
    setup: Setup, options: Mapping[str, Any], folder: Path | None, **loading: Any
) -> PreTrainedModel:
    """Load the model from `folder`, or from `setup.source` if there is no folder.

    On ranks that are about to reload a checkpoint, every weight that it stores is NaN in `setup.source`.
    """
    cell = setup.cell
    if cell.backend.build:
        refuse_options_with_build(options)
        return setup.build(folder or setup.hf_folder, setup.layout)[0]
    config, kernels = configure(setup, options)
    if cell.model.quantization and not folder and setup.source.is_quantized and loader_dequantizes(cell):
        config.quantization_config = cell.model.quantization | {"dequantize": True}
    if cell.model.trust_remote_code:
        folder = folder or setup.hf_folder
    dtype = torch.float32 if cell.autocasts else setup.dtype
    model = load_pretrained(cell.model, folder or setup.source, config, dtype=dtype, **kernels, **loading)
    if cell.dtype.fp8_products:
        convert_to_fp8(model, setup.traits.parameters, options.get(RECIPE_OPTION))
    return model


def tap_model(modules: Mapping[str, nn.Module], setup: Setup, taps: Taps) -> None:
    theirs = setup.user_taps(modules)
    ours = {name: module for name, module in modules.items() if name not in theirs.values()}
    tap_hf_modules(taps, ours, setup.traits)
    for their_name, hf_name in theirs.items():
        taps.on_output(modules[their_name], Kind.LAYER, emit_hf_layer(hf_name))


def buffer_pieces(setup: Setup, buffers: Iterable[tuple[str, Tensor]]) -> Iterator[Piece]:
    """The buffers that a checkpoint stores. No layout splits them."""
    return (Piece(name, buffer) for name, buffer in buffers if name in setup.source.buffers)


def describe_kernels(config: PreTrainedConfig) -> dict[str, str]:
    # transformers has no public getter for the kernel that it settled on.
    return {"layer_spec": "transformers", "attention": str(config._attn_implementation)}


def summed_loss(model: PreTrainedModel, logits: Tensor, labels: Tensor) -> Tensor:
    return model.loss_function(
        logits=logits,
        labels=labels,
        shift_labels=labels,
        vocab_size=model.config.get_text_config().vocab_size,
        num_items_in_batch=1,
    )


@torch.no_grad()
def report_token_losses(model: PreTrainedModel, logits: Tensor, microbatch: Microbatch, sink: Sink) -> None:
    """Report each token's loss. `model.loss_function` returns only a sum, so it is called once per token."""
    if not sink.wants(Kind.TOKEN_LOSS):
        return
    losses = torch.zeros(microbatch.labels.shape, device=logits.device)
    for row, column in (microbatch.labels != IGNORED).nonzero().tolist():
        one = slice(row, row + 1), slice(column, column + 1)
        losses[row, column] = summed_loss(model, logits[one], microbatch.labels[one])
    sink.token_losses(losses, microbatch.labelled_tokens)


def training_inputs(setup: Setup, model: nn.Module, microbatch: Microbatch) -> dict[str, Any]:
    """The model's arguments for a forward pass that also returns the loss."""
    for_loss = loss_inputs(setup.traits.behaviour.loss_call, microbatch, setup.loss_divisor(microbatch))
    return forward_inputs(model, microbatch) | for_loss


def share_of_loss(setup: Setup, model: nn.Module, output: Any, microbatch: Microbatch) -> Tensor:
    """The microbatch's share of the loss. Its balancing loss is averaged, where the model adds it whole."""
    if not isinstance(getattr(output, "aux_loss", None), Tensor):
        divisor = setup.loss_divisor(microbatch)
        return divided_loss(setup.traits.behaviour.loss_call, output, microbatch, divisor)
    # The model adds the loss whether or not the backend file's `balancing_loss` turns it off.
    share = setup.cell.objective.balances / (setup.num_microbatches * setup.layout.dp)
    correction = share * _without_padding(setup, model, output, microbatch) - output.aux_loss
    return output.loss + model.config.router_aux_loss_coef * correction


def _without_padding(setup: Setup, model: nn.Module, output: Any, microbatch: Microbatch) -> Tensor:
    """The balancing loss over the real tokens. Packed and empty rows have no mask that hides the rest."""
    is_real = microbatch.tokens >= 0
    mask = microbatch.attention_mask
    if not is_real.any():
        return 0 * output.aux_loss
    if is_real.all() or (mask is not None and is_real.equal(mask.bool())):
        return output.aux_loss
    modules = (sys.modules[base.__module__] for base in type(model).__mro__)
    family = next(module for module in modules if hasattr(module, "load_balancing_loss_func"))
    return family.load_balancing_loss_func(
        output.router_logits, setup.traits.num_experts, setup.traits.experts_per_token, is_real.long()
    )
