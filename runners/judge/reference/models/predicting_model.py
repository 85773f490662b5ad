"""Hugging Face's class as the truth, with a head for multi-token prediction, which that class cannot train.

The head follows section 2.2 of DeepSeek-V3's paper. At depth k, position i joins the embedding of token i + k
with its own output at depth k - 1, goes through one more block, and predicts the label of position i + k.
"""

import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runners.jobs.reference import ReferenceSpec
from runners.judge.reference.models.held_weights import HeldWeights, load_model
from runners.judge.reference.models.hf_model import HfModel
from runners.judge.reference.models.long_inputs import WholeParts
from runners.models.batch import Batch, Microbatch
from runners.models.checkpoint.source import Source
from runners.models.hf.calls import main_output
from runners.models.hf.taps import emit_hf_layer
from runners.models.training import prediction_head as head
from runners.models.training.token_weights import prediction_weights
from runners.observe.pieces import Kind
from runners.observe.sink import Sink


class _Blocks(nn.ModuleList):
    """The model's blocks and then the head's, which the model's own loop does not reach."""

    def __iter__(self) -> Iterator[nn.Module]:
        return (block for block in super().__iter__() if not hasattr(block, head.PROJECTION))


class PredictingModel(HfModel):
    def __init__(
        self, spec: ReferenceSpec, source: Source, device: torch.device, truth: HfModel | None = None
    ) -> None:
        super().__init__(spec, source, device, truth)
        traits, module = spec.model.traits, self.model.get_submodule
        self.parts = WholeParts(self.model, traits, device, None)
        self._blocks = head.head_blocks(traits)
        self._tapped = [name for one in traits.prediction_layers for name in head.tapped_in_head(traits, one)]
        for name in self._tapped:
            self._taps.on_output(module(name), Kind.LAYER, emit_hf_layer(name))
        # The head's blocks take the mask and the positions that the last block was given.
        self._last_call: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        self._normed = torch.empty(0)
        last_block = module(traits.anatomy.inside(traits.num_layers - 1, None))
        last_block.register_forward_pre_hook(self._keep_call, with_kwargs=True)
        module(str(traits.anatomy.final_norm)).register_forward_hook(self._keep_normed)
        # For each depth, as [tokens] of the current batch.
        self._ids_ahead: list[Tensor] = []
        self._loss_weights: list[Tensor] = []

    def _load(self) -> HeldWeights:
        model = load_model(self.spec, self._source, self._add_head).eval()
        model.config.output_router_logits = False
        return HeldWeights(self.spec, self._source, self.device, self._dtype_of, model)

    def _add_head(self, model: Any) -> None:
        traits = self.spec.model.traits
        blocks = _Blocks(model.get_submodule(traits.anatomy.blocks))
        final_norm = model.get_submodule(traits.anatomy.final_norm)
        for name in head.head_blocks(traits):
            block = copy.deepcopy(blocks[traits.num_layers - 1])
            block.enorm, block.hnorm = copy.deepcopy(final_norm), copy.deepcopy(final_norm)
            block.eh_proj = nn.Linear(2 * traits.hidden_size, traits.hidden_size, bias=False)
            block.shared_head = nn.ModuleDict({"norm": copy.deepcopy(final_norm)})
            for buffer_name, buffer in block.named_buffers(name):
                if buffer_name in self._source.buffers:
                    buffer.data = self._source.read(buffer_name)
            blocks.append(block)
        model.set_submodule(traits.anatomy.blocks, blocks)

    def _keep_call(self, _block: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._last_call = arguments[1:], options

    def _keep_normed(self, _norm: nn.Module, _arguments: Any, output: Tensor) -> None:
        self._normed = output

    def tapped_modules(self) -> list[nn.Module]:
        return [*super().tapped_modules(), *map(self.model.get_submodule, self._tapped)]

    def _passes(self, batch: Batch, *arguments: Any, **options: Any) -> Iterator[tuple[Microbatch, Any]]:
        depths = range(1, len(self._blocks) + 1)
        self._ids_ahead = [_ids_ahead(batch, depth).to(self.device) for depth in depths]
        if torch.is_grad_enabled():
            self._loss_weights = [prediction_weights(self.spec, batch, depth) for depth in depths]
        return super()._passes(batch, *arguments, **options)

    def _inputs(self, microbatch: Microbatch) -> dict[str, Any]:
        ahead = [ids[microbatch.tokens] for ids in self._ids_ahead]
        return {"model": super()._inputs(microbatch), "ids_ahead": ahead}

    def _call(self, inputs: dict[str, Any]) -> Any:
        anatomy, module = self.spec.model.traits.anatomy, self.model.get_submodule
        logits = self.model(**inputs["model"]).logits
        hidden, (arguments, options), logits_ahead = self._normed, self._last_call, []
        for block, ids in zip(map(module, self._blocks), inputs["ids_ahead"], strict=True):
            joined = torch.cat([block.enorm(module(anatomy.embedding)(ids)), block.hnorm(hidden)], -1)
            hidden = block.shared_head.norm(main_output(block(block.eh_proj(joined), *arguments, **options)))
            logits_ahead.append(module(anatomy.head)(hidden))
        return SimpleNamespace(logits=logits, logits_ahead=logits_ahead)

    def _further_loss(self, microbatch: Microbatch, output: Any, sink: Sink) -> Tensor | int:
        terms = []
        for index, name in enumerate(self._blocks):
            # Each loss is recorded at the token whose label it has.
            later = microbatch.at(torch.arange(microbatch.tokens.shape[1])[index + 1 :])
            losses = self._losses(output.logits_ahead[index][:, : -index - 1], later)
            sink.by_token(Kind.TOKEN_LOSS, name, losses[..., None], later.labelled_tokens)
            terms.append((losses * self._loss_weights[index][later.tokens].to(self.device)).sum())
        return sum(terms)


def _ids_ahead(batch: Batch, depth: int) -> Tensor:
    """The id that comes `depth` places after each token in its row, or 0 past the row's end, [tokens].

    A position whose document ends before that has no loss, but its block's router still counts it.
    """
    rows = ([token for document in row.documents for token in document.ids] for row in batch.rows)
    return torch.cat([F.pad(torch.tensor(ids), (0, depth))[depth:] for ids in rows])
