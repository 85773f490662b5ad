"""Draws a seeded sample from a data set of any size."""

import heapq
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from matrix.config.data.columns import Columns
from matrix.config.data.formats import open_table
from matrix.config.data.pictures import find_sources, illustrated
from matrix.config.data.table import BadRow
from runners.declared.prompts import Origin, Prompt, is_packed, without_marks
from runners.errors import UsageError

MAX_ROWS_READ = 10_000


def read_sample(
    path: Path, size: int, seed: int = 0, column: Sequence[str] = ()
) -> tuple[tuple[Prompt, ...], Origin]:
    """At most `size` prompts, in the file's order. The same rows give the same sample in every format."""
    if column[2:]:
        raise UsageError("column= takes the name of the text, or those of a prompt and its answer.")
    columns = Columns(column)
    rng = random.Random(seed)
    table = open_table(path, columns)
    num_read = min(table.num_rows, max(MAX_ROWS_READ, 2 * size))
    num_filled = 0
    wanted = set(random.Random(seed).sample(range(table.num_rows), num_read))

    def lots() -> Iterator[tuple[float, int, str, Prompt, Any]]:
        """Each prompt with a random number. Those with the smallest numbers are drawn."""
        nonlocal num_filled
        has_packed = False
        for place, row in table.fetch(wanted):
            try:
                prompt = columns.prompt(row)
                to_json(prompt)  # as a job's file will hold it
            except BadRow as error:
                raise UsageError(f"{path}, {place}: {error}") from None
            except (PydanticSerializationError, ValueError, RecursionError):
                raise UsageError(f"{path}, {place}: it has half a character, or nests too deeply.") from None
            if prompt:
                num_filled += 1
                lot = rng.random()
                # However few rows are packed, one is drawn: only they show a leak across documents.
                if is_packed(prompt) and not has_packed:
                    lot = -1.0
                    has_packed = True
                yield lot, num_filled, place, prompt, row

    drawn = sorted(heapq.nsmallest(size, lots()), key=lambda lot: lot[1])
    if not drawn:
        why = ": all rows that were read are empty" if num_read else ""
        raise UsageError(f"{path} has no prompts{why}.")
    prompts = []
    for *_, prompt, row in drawn:
        sources, own_column = find_sources(row)
        if column and sources:
            prompts.append(without_marks(prompt))
            continue
        prompts.append(illustrated(prompt, sources, path))
        if own_column and prompts[-1] is not prompt:
            columns.used[own_column] = None
    origin = Origin(
        file=str(path),
        num_rows=table.num_rows,
        num_read=num_read,
        num_empty=num_read - num_filled,
        columns=tuple(columns.used),
        unread_columns=tuple(name for name in columns.seen if name not in columns.used),
        places=tuple(place for _, _, place, *_ in drawn),
        split=table.split,
    )
    return tuple(prompts), origin
