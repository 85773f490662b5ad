"""What a backend class is given, and what it provides."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch
from torch import nn
from transformers import PreTrainedConfig

from runners.backends.hooks.patches import apply_patches
from runners.base.import_path import resolve
from runners.cell import Cell
from runners.errors import UsageError
from runners.generation import Generation, Request
from runners.layout import Layout
from runners.models.batch import IGNORED, Batch, Microbatch
from runners.models.checkpoint.pretrained import save_checkpoint
from runners.models.checkpoint.source import Source
from runners.models.training.token_weights import count_microbatches
from runners.observe.pieces import Piece
from runners.observe.sink import Sink
from runners.observe.taps import match_taps
from runners.traits import Traits


@dataclass
class RankNotes:
    """What a rank reports besides tensors: the hooks that it used, notes, and problems that it found."""

    used_hooks: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    objections: dict[str, str] = field(default_factory=dict)  # the reason for each place that is wrong
    doubts: list[str] = field(default_factory=list)  # why it may be another model; `weights` is `unjudged`
    awaited_options: dict[str, str] = field(default_factory=dict)  # the error for each, if no rank reads it
    read_options: set[str] = field(default_factory=set)
    idle_options: dict[str, str] = field(default_factory=dict)  # the reason for each, of an `options_file`
    fusions: list[str] = field(default_factory=list)  # those that are turned on
    called_kernels: set[str] = field(default_factory=set)

    @property
    def unread_options(self) -> dict[str, str]:
        return {name: error for name, error in self.awaited_options.items() if name not in self.read_options}

    def note(self, text: str) -> None:
        """Add a note that is shown in the report and does not affect the verdict."""
        self.notes.append(text)

    def object_to(self, where: str, what: str) -> None:
        """Record that what was loaded is not the expected model.

        This fails the first check that the cell runs, which is normally `weights`.
        """
        self.objections.setdefault(where, what)


@dataclass(frozen=True)
class Setup:
    """The argument of a backend's constructor. The default process group is already up."""

    cell: Cell
    # The layout that these ranks run. During a reload it can differ from `cell.layout`.
    layout: Layout
    config: PreTrainedConfig
    source: Source
    batch: Batch
    device: torch.device
    clip: float
    trains: bool
    # True on the ranks that load a checkpoint, where `cell.layout` is the layout that saved it.
    is_reloading: bool
    scratch: Path
    notes: RankNotes = field(default_factory=RankNotes)

    @property
    def remarks(self) -> NoReturn:
        raise UsageError("`setup.remarks` was removed. Write `setup.notes`.")

    def build(self, hf_folder: Path, parallel: Any) -> list[nn.Module]:
        """Call the backend file's `build` function, and return this rank's model chunks."""
        assert self.cell.backend.build
        self.notes.used_hooks.add(self.cell.backend.build)
        built = resolve(self.cell.backend.build)(hf_folder, parallel)
        return list(built) if isinstance(built, list | tuple) else [built]

    def after_build(self, module: nn.Module) -> None:
        """Apply the `after_build` patches. A backend calls this on each chunk before the engine wraps it."""
        apply_patches(self.cell.backend.patches.after_build, module)
        self.notes.used_hooks.update(self.cell.backend.patches.after_build)

    def user_taps(self, modules: Collection[str]) -> dict[str, str]:
        """Which of these modules the backend file's `taps` name, each with its HF name."""
        taps = self.cell.backend.taps
        self.notes.used_hooks.update(name for name in taps if match_taps({name: name}, modules))
        return match_taps(taps, modules)

    @property
    def traits(self) -> Traits:
        return self.cell.model.traits

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    @property
    def options(self) -> dict[str, Any]:
        return self.cell.backend.options

    def with_options(self, options: dict[str, Any]) -> "Setup":
        """A copy whose backend has these options in place of its own."""
        return replace(self, cell=self.cell.but(backend=self.cell.backend.but(options=options)))

    @property
    def num_microbatches(self) -> int:
        """The number of microbatches that each data-parallel rank runs for one batch."""
        return count_microbatches(self.cell.but(layout=self.layout), self.batch)

    def microbatches_for(self, batch: Batch) -> int:
        """The number of microbatches for this batch: fewer for few rows, as an empty one costs as much."""
        if batch is self.batch or self.layout.vp > 1:
            return self.num_microbatches
        return min(self.num_microbatches, -(-len(batch.rows) // self.layout.dp))

    def microbatches(self, batch: Batch, dp_rank: int, multiple_of: int = 1) -> list[Microbatch]:
        """One data-parallel rank's microbatches, on the device, with lengths that `multiple_of` divides."""
        mine = batch.microbatches(dp_rank, self.layout.dp, self.microbatches_for(batch), multiple_of)
        return [microbatch.to(self.device) for microbatch in mine]

    def loss_divisor(self, microbatch: Microbatch) -> int:
        """What a microbatch's summed loss is divided by, to give its share of the batch's loss."""
        if self.cell.objective.loss_mean == "tokens":
            return self.batch.num_labels
        return max(1, int((microbatch.labels != IGNORED).sum())) * self.num_microbatches * self.layout.dp

    @cached_property
    def hf_folder(self) -> Path:
        """The model as a Hugging Face checkpoint. For ranks that reload without an adapter, it is all NaN.

        Those ranks write it together, so either all of them ask for it or none does.
        """
        if self.source.folder:
            return self.source.folder
        weights = {name: self.source.read(name) for name in self.source.shapes}
        # `save_pretrained` writes on rank 0 only, so all ranks share one folder and wait until it is written.
        folder = self.scratch.parent / "blank"
        save_checkpoint(self.cell.model, weights, folder)
        torch.distributed.barrier()
        return folder


class Engine(Protocol):
    """Only `forward` or `generate` is required. A check whose methods are missing is `unsupported`.

    `spec`, a subclass of `runners.backends.spec.BackendSpec`, says what the class can run.
    A class with no spec may declare these in its place:
        layout_parts = ()           the parts that it can run, such as ("tp", "dp")
        reports_layers = False      `forward` reports every module in `traits.tapped_modules`
        restores_optimizer = False  `load` restores the optimizer's state
    A class that can also load only the weights of its checkpoint has `load_weights(folder)`.
    One that trains an adapter may have `merged_weights()`, which is called last.
    One that holds something outside its process may have `close()`, which is called even after a failure.
    An instance may set `details`, a dict of what ran, for the result. Its `zero_stage` witnesses ZeRO's.
    """

    def __init__(self, setup: Setup) -> None: ...

    def forward(self, batch: Batch, sink: Sink) -> None:
        """Report logits, layers and routing."""

    def train_step(self, batch: Batch, sink: Sink) -> None:
        """Take one optimizer step. Report token losses, the loss, routing, gradients and their norm."""

    def weights(self, master: bool = False) -> Iterable[Piece]:
        """What this rank holds: the model's weights, or the optimizer's fp32 copies."""

    def generate(self, request: Request, sink: Sink) -> Sequence[Generation]:
        """One for each prompt, or none on a rank that does not sample. Report routing."""

    def update_weights(self, folder: Path) -> None:
        """Serve this Hugging Face checkpoint from now on, as a sampler does after a trainer's step."""

    def update_adapter(self, folder: Path) -> None:
        """Serve the adapter in this folder of peft's from now on, in place of the cell's."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...
