"""Finds out what a model's tokenizer makes of the prompts, and words it for the report."""

from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from matrix.planning.probe import Prober
from reports.grid import counted
from runners.cell import Cell
from runners.declared.prompts import BatchSize, Origin
from runners.jobs.specs import InputJob
from runners.models.checkpoint.files import fingerprint

_NAMED_COLUMNS = 8


class Batches:
    """Measures the batch once for each model, input and seed. Prompts that test nothing are refused."""

    def __init__(self, prober: Prober, is_dry_run: bool) -> None:
        self._prober = prober
        self._is_dry_run = is_dry_run
        self._sizes: dict[tuple[str, str, str, int], BatchSize] = {}

    def with_size(self, cell: Cell) -> Cell:
        model = cell.model
        # A dry run need not have fetched the tokenizer.
        if not (cell.input.prompts and cell.runnable) or (self._is_dry_run and not model.miniature):
            return cell
        key = model.name, model.traits.model_type, cell.input.name, cell.seed
        if key not in self._sizes:
            files = fingerprint(model.folder) if model.folder and not model.miniature else None
            job = InputJob(folder=Path(), input=cell.input, model=model, seed=cell.seed)
            depends_on = files, metadata.version("transformers")
            self._sizes[key] = self._prober.cached(job, depends_on, BatchSize, "size.json")
        return cell.but(input=cell.input.but(size=self._sizes[key]))


def batch_notes(cell: Cell) -> Iterator[str]:
    spec, size = cell.input, cell.input.size
    if spec.origin and (sentences := list(_reading(spec.origin))):
        yield f"Input {spec.name}: {' '.join(sentences)}"
    if not size or not (spec.origin or size.num_cut or size.remarks or size.num_prompts < len(spec.prompts)):
        return
    total = len(spec.prompts) + (spec.origin.num_rows - len(spec.origin.places) if spec.origin else 0)
    rows = f"{size.num_prompts:,} of {total:,} {'row' if total == 1 else 'rows'}"
    if size.num_prompts < total - (spec.origin.num_empty if spec.origin else 0):
        rows += f", drawn with seed={cell.seed},"
    if size.num_fillers:
        rows += f" and {counted(size.num_fillers, 'built-in prompt')}"
    sentences = [f"{rows} gave {size.num_tokens:,} tokens, {size.num_labels:,} of them labelled."]
    if size.num_cut:
        why = "by length=" if size.cut_to == spec.length else "the most that the model allows"
        sentences.append(f"It cut {counted(size.num_cut, 'row')} to {size.cut_to:,} tokens, {why}.")
    yield f"Input {spec.name} on {cell.model.name}: {' '.join([*sentences, *size.remarks])}"


def _reading(origin: Origin) -> Iterator[str]:
    if origin.columns:
        read = ", ".join(origin.columns)
        unread = ", ".join(origin.unread_columns[:_NAMED_COLUMNS])
        if len(origin.unread_columns) > _NAMED_COLUMNS:
            unread += ", ..."
        yield f"Read {read}; not {unread}." if unread else f"Read {read}."
    if origin.num_empty:
        among = f" among the {origin.num_read:,} that were read" if origin.num_read < origin.num_rows else ""
        yield f"Passed over {counted(origin.num_empty, 'empty row')}{among}."
