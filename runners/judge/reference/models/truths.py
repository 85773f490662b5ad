"""Chooses the class that the truth is made from."""

import torch

from runners.cell import Device
from runners.jobs.reference import ReferenceSpec
from runners.judge.floors.fp8_products import round_products
from runners.judge.reference.model import Truth
from runners.judge.reference.models.hf_model import HfModel
from runners.judge.reference.models.own_model import OwnModel
from runners.judge.reference.models.predicting_model import PredictingModel
from runners.judge.reference.models.score_model import ScoreModel
from runners.models.checkpoint.source import Source


class _TruthOfClass:
    def __init__(
        self, kind: type[HfModel], spec: ReferenceSpec, source: Source, device: torch.device
    ) -> None:
        self._kind, self._arguments = kind, (spec, source, device)
        self._exact = kind(*self._arguments)

    def in_fp64(self) -> HfModel:
        return self._exact

    def in_cells_dtype(self) -> HfModel:
        floor = self._kind(*self._arguments, truth=self._exact)
        if floor.spec.dtype.fp8_products:
            round_products(floor.model, floor.spec.model.traits.parameters)
        return floor


def truth_of(spec: ReferenceSpec, source: Source, device: Device) -> Truth:
    return _TruthOfClass(_class_of(spec), spec, source, torch.device(device))


def _class_of(spec: ReferenceSpec) -> type[HfModel]:
    if spec.model.is_own:
        return OwnModel
    if spec.model.traits.prediction_layers:
        return PredictingModel
    return ScoreModel if spec.model.traits.scores else HfModel
