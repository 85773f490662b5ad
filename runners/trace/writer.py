"""Writes one rank's part of a trace: a file of tensors for each phase, and one record."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from runners.cell import Cell
from runners.declared.phases import phase_file
from runners.observe.pieces import Kind, Piece
from runners.observe.product_counts import counting_work, work_file
from runners.observe.sink import Sink
from runners.trace.records import RankTrace, trace_file


class TraceWriter:
    def __init__(self, folder: Path, rank: int, record: RankTrace) -> None:
        self.folder, self.rank, self.record = folder, rank, record

    def update(self, **fields: Any) -> None:
        self.record = self.record.but(**fields)

    def save_record(self) -> None:
        self.record.write(trace_file(self.folder, self.rank))

    def save_phase(self, phase: str, sink: Sink) -> None:
        """Ends the phase. From then on it can be judged, even if the rank dies."""
        sink.save(phase_file(self.folder, phase, self.rank))

    def save_pieces(self, phase: str, pieces: Mapping[Kind, Iterable[Piece]]) -> None:
        sink = Sink(pieces.keys())
        for kind, of_that_kind in pieces.items():
            sink.extend(kind, of_that_kind)
        self.save_phase(phase, sink)

    def counting_products(self, cell: Cell, phase: str, sink: Sink) -> AbstractContextManager[Any]:
        return counting_work(cell, sink, work_file(self.folder, phase, self.rank))
