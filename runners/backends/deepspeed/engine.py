"""The `deepspeed` backend."""

from collections.abc import Iterable
from pathlib import Path

import deepspeed
import torch

from runners.backends.deepspeed.drivers.hf_layers import HfLayers
from runners.backends.deepspeed.drivers.pipeline import Pipeline
from runners.backends.deepspeed.drivers.reading import merged_pieces
from runners.backends.deepspeed.drivers.whole import WholeModel
from runners.backends.deepspeed.internals import allow_cpu
from runners.backends.deepspeed.spec import DeepSpeedSpec
from runners.backends.protocol import Setup
from runners.backends.spec import BackendSpec
from runners.models.batch import Batch
from runners.observe.pieces import Piece
from runners.observe.sink import Sink

_TAG = "matrix"


class DeepSpeedEngine:
    spec: type[BackendSpec] = DeepSpeedSpec

    def __init__(self, setup: Setup) -> None:
        allow_cpu(setup.device.type)
        deepspeed.init_distributed(torch.distributed.get_backend())
        self.setup = setup
        self.driver = self._make_driver()
        self.details = self.driver.details
        self.modules = self.driver.modules
        if setup.layout.zero:
            self.details["zero_stage"] = str(int(self.driver.runtime.engine.zero_optimization_stage()))

    def _make_driver(self) -> Pipeline | WholeModel:
        # A pipeline's checkpoint loads only into another pipeline. So this tests the layout that saved, and a
        # reload into a layout without pp builds a pipeline of one stage.
        if self.setup.cell.layout.pp > 1:
            return Pipeline(self.setup, HfLayers(self.setup))
        return WholeModel(self.setup)

    def forward(self, batch: Batch, sink: Sink) -> None:
        self.driver.forward(batch, sink)

    def train_step(self, batch: Batch, sink: Sink) -> None:
        self.driver.train_step(batch, sink)

    def weights(self, master: bool = False) -> Iterable[Piece]:
        yield from self.driver.runtime.weights(master)
        if not master:
            yield from self.driver.buffers()

    def merged_weights(self) -> Iterable[Piece]:
        assert isinstance(self.driver, WholeModel), "a pipeline takes no adapter"
        return merged_pieces(self.driver.wrapper, self.setup.source.canonical)

    def save(self, folder: Path) -> None:
        self.driver.runtime.engine.save_checkpoint(str(folder), _TAG)

    def load(self, folder: Path) -> None:
        # A pipeline loads only the weights, because its optimizer state fits only the stages that saved it.
        self._load(folder, module_only=isinstance(self.driver, Pipeline))

    def load_weights(self, folder: Path) -> None:
        # Under ZeRO 3 the weights are saved only as the optimizer's partitions, so they cannot load alone.
        if self.setup.layout.zero == 3:
            raise NotImplementedError
        self._load(folder, module_only=True)

    def _load(self, folder: Path, module_only: bool) -> None:
        engine = self.driver.runtime.engine
        loaded, _ = engine.load_checkpoint(str(folder), _TAG, load_module_only=module_only)
        if not loaded:
            raise RuntimeError(f"DeepSpeed found no checkpoint in {folder}")
