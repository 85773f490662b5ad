"""Rows that come packed stay packed, as separate documents."""

import json
from types import SimpleNamespace

import pytest

from matrix.config.data.input_file import from_path
from runners.errors import UsageError
from runners.models.inputs.job import make_batch

MODEL = SimpleNamespace(
    name="tiny", miniature=True, traits=SimpleNamespace(vocab_size=257, max_positions=2048, vision=None)
)
IDS = [1, 2, 3, 4, 5, 6, 7, 8, 9]
PADDED = {"input_ids": [*IDS, 0, 0], "labels": [*IDS, -100, -100]}
POSITIONS = [0, 1, 2, 0, 1, 0, 1, 2, 3]
SPELLINGS = {
    "positions": {"input_ids": IDS, "position_ids": POSITIONS},
    "lengths": {"input_ids": IDS, "seq_lengths": [3, 2, 4]},
    "numbered mask": {**PADDED, "attention_mask": [1, 1, 1, 2, 2, 3, 3, 3, 3, 0, 0]},
    "offsets": {"input_ids": IDS, "cu_seqlens": [0, 3, 5, 9]},
    "numbers": {"input_ids": IDS, "seq_idx": [0, 0, 0, 1, 1, 2, 2, 2, 2]},
    "unmasked padding": {**PADDED, "attention_mask": [1] * 11, "position_ids": [*POSITIONS, 0, 0]},
    "counted padding": {**PADDED, "position_ids": [*POSITIONS, 0, 1]},
    "left padding": {
        "input_ids": [0, *IDS],
        "attention_mask": [False] + [True] * 9,
        "seq_lengths": [3, 2, 4],
    },
}


def batch_of(path, **sizes):
    return make_batch(from_path(str(path)).drawn(0, None, **sizes), MODEL, 0)


def ids_of(batch):
    return [[list(document.ids) for document in row.documents] for row in batch.rows]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_documents(write, spelling):
    batch = batch_of(write("p.jsonl", json.dumps(SPELLINGS[spelling])))
    (microbatch,) = batch.microbatches()
    assert batch.packed
    assert microbatch.input_ids.tolist() == [IDS]
    assert microbatch.position_ids.tolist() == [POSITIONS]
    assert microbatch.labels.tolist() == [[2, 3, -100, 5, -100, 7, 8, 9, -100]]


def test_a_collators_offsets_count_through_its_rows(write):
    collated = {
        "input_ids": [[1, 2, 3, 4], [5, 6, 7, 8]],
        "cu_seq_lens_q": [0, 2, 4, 8, 8],
        "max_length_q": 4,
    }
    assert ids_of(batch_of(write("p.json", json.dumps(collated)))) == [[[1, 2], [3, 4]], [[5, 6, 7, 8]]]


def test_plain_positions_pack_nothing(write):
    row = {"input_ids": [0, 0, 5, 6], "attention_mask": [0, 0, 1, 1], "position_ids": [1, 1, 0, 1]}
    batch = batch_of(write("p.jsonl", json.dumps(row)))
    assert (ids_of(batch), batch.packed) == ([[[5, 6]]], False)


def test_a_cut_row_is_still_packed(write):
    path = write("p.jsonl", json.dumps({"input_ids": list(range(30)), "seq_lengths": [10, 10, 10]}))
    assert ids_of(batch_of(path, length=6)) == [[[0, 1, 2], [10, 11, 12]]]


def test_one_packed_row_among_many_is_in_the_batch(write):
    rows = [{"input_ids": [n % 200, 201]} for n in range(500)] + [SPELLINGS["lengths"]]
    path = write("p.json", json.dumps(rows))
    for sizes in ({}, {"batch_size": 2}):
        assert [[1, 2, 3], [4, 5], [6, 7, 8, 9]] in ids_of(batch_of(path, **sizes))


def test_few_documents_are_packed_if_the_input_says_so(write):
    write("p.json", json.dumps([{"input_ids": [n, n + 1]} for n in range(4)]))
    batch = batch_of(write("mine.yaml", "file: p.json\nrows: packed"))
    assert ids_of(batch) == [[[0, 1], [1, 2]], [[2, 3], [3, 4]]]


def test_lengths_that_do_not_add_up_are_refused(write):
    with pytest.raises(UsageError, match="item 1: it has 9 input_ids, but its seq_lengths add up to 5"):
        batch_of(write("p.jsonl", json.dumps({"input_ids": IDS, "seq_lengths": [3, 2]})))
