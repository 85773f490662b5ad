"""Hugging Face's class as the truth, with a head for rewards or classes in place of that for tokens."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from runners.jobs.reference import ReferenceSpec
from runners.judge.reference.models.held_weights import HeldWeights, load_model
from runners.judge.reference.models.hf_model import HfModel
from runners.judge.reference.models.long_inputs import WholeParts
from runners.models.checkpoint.source import Source


class ScoreModel(HfModel):
    """A `ReferenceModel` whose logits are each position's scores. The script picks those that count."""

    def __init__(
        self, spec: ReferenceSpec, source: Source, device: torch.device, truth: HfModel | None = None
    ) -> None:
        super().__init__(spec, source, device, truth)
        self.parts = WholeParts(self.model, spec.model.traits, device, None)

    def _load(self) -> HeldWeights:
        traits = self.spec.model.traits

        def swap_head(model: Any) -> None:
            delattr(
                model,
                next(
                    name for name, child in model.named_children() if child is model.get_output_embeddings()
                ),
            )
            num_scores, width = traits.parameters[f"{traits.anatomy.head}.weight"].shape
            has_bias = f"{traits.anatomy.head}.bias" in traits.parameters
            setattr(model, traits.anatomy.head, nn.Linear(width, num_scores, has_bias))

        model = load_model(self.spec, self._source, swap_head).eval()
        model.config.output_router_logits = False
        return HeldWeights(self.spec, self._source, self.device, self._dtype_of, model)

    def _call(self, inputs: dict[str, Any]) -> Any:
        anatomy = self.spec.model.traits.anatomy
        hidden = self.model.get_submodule(anatomy.stack)(**inputs)[0]
        return SimpleNamespace(logits=self.model.get_submodule(anatomy.head)(hidden))
