"""Tokens and labels, through a real tokenizer."""

import json

import pytest

from matrix.planning.cell.batches import batch_notes
from runners.errors import UsageError


def test_the_report_says_what_was_used_and_cut(plan_cell, write):
    rows = [{"id": n, "prompt": "ab" * 10, "completion": "cd" * 900} for n in range(100)] + [{"text": ""}]
    path = write("rows.json", json.dumps(rows))
    reading, using = batch_notes(plan_cell(f"input={path}", "length=1000"))
    assert reading.endswith("Read prompt, completion; not id. Passed over 1 empty row.")
    assert using.endswith(
        "8 of 101 rows, drawn with seed=0, gave 8,000 tokens, 7,840 of them labelled. "
        "It cut 8 rows to 1,000 tokens, by length=."
    )
    with pytest.raises(UsageError, match="no row has a label within 16 tokens"):
        plan_cell(f"input={path}", "length=16", "batch_size=4")
