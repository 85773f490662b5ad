"""DeepSpeed's all-to-all attention on a Hugging Face model."""

from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from runners.backends.hf.model import describe_kernels
from runners.cell import Cell
from runners.models.batch import visible_positions

# `register_with_transformers` replaces the attention function registered under this name for the whole
# process. A separate name leaves transformers' own "sdpa" intact.
_KERNEL = "sdpa_within_documents"


def keeps_kernel(cell: Cell, options: Mapping[str, Any]) -> bool:
    """Whether the model's own attention runs, and not `sdpa_within_documents`.

    matrix joins the rows of any input, which takes a mask. But where someone's own training needs one too,
    it would go without, and so must their cell.
    """
    needs_mask = cell.input.rows == "packed" or any(cell.model.traits.windows)
    return "attn_implementation" in options or (needs_mask and not cell.backend.is_shipped)


def install_ulysses(model: PreTrainedModel, size: int, keep_kernel: bool) -> Any:
    """Switch the model to Ulysses attention, and return the `mpu` object for `deepspeed.initialize`."""
    # Some configs, such as Mixtral's, have `head_dim=None`. `register_with_transformers` computes the head
    # size only if the attribute is absent, and would otherwise use None as the size.
    if getattr(model.config, "head_dim", 0) is None:
        model.config.head_dim = model.config.hidden_size // model.config.num_attention_heads
    if not keep_kernel:
        AttentionInterface.register(_KERNEL, sdpa_within_documents)
        model.set_attn_implementation(_KERNEL)
    kernel = describe_kernels(model.config)["attention"]
    return UlyssesSPAttentionHF.register_with_transformers(model, kernel, size, micro_batch_size=1)


def sdpa_within_documents(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Run sdpa with a mask rebuilt from the position ids, so that packed documents stay separate.

    `UlyssesSPAttentionHF` is given no attention mask, but does gather the whole sequence's position ids.
    """
    visible = visible_positions(kwargs["position_ids"])
    if window := kwargs.get("sliding_window"):
        visible &= torch.ones_like(visible).triu(1 - window)
    return sdpa_attention_forward(module, query, key, value, visible, **kwargs)
