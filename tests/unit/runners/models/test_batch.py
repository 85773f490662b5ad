from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runners.cell import Input, Message
from runners.models.batch import IGNORED, visible_positions
from runners.models.inputs.job import make_batch

MODEL = SimpleNamespace(
    miniature=True, traits=SimpleNamespace(vocab_size=257, max_positions=2048, vision=None)
)
inputs = st.builds(
    Input,
    name=st.just("any"),
    rows=st.sampled_from(["full", "padded", "packed"]),
    side=st.sampled_from(["left", "right", "both"]),
    batch_size=st.integers(1, 9),
    length=st.integers(2, 20),
)


@given(inputs, st.integers(1, 4), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_every_token_lands_once_with_its_own_id_position_and_label(spec, dp, count, multiple, repack):
    batch = make_batch(spec, MODEL, seed=1)
    split = batch.packed_microbatches if repack else batch.microbatches

    def by_token(microbatches):
        fields = [torch.stack([m.tokens, m.input_ids, m.position_ids, m.labels], -1) for m in microbatches]
        return sorted(row for field in fields for row in field.view(-1, 4).tolist() if row[0] >= 0)

    shares = [microbatch for rank in range(dp) for microbatch in split(rank, dp, count, multiple)]
    assert len(shares) == dp * count
    assert all(microbatch.tokens.shape[1] % multiple == 0 for microbatch in shares)
    assert by_token(shares) == by_token(batch.alone(4, 2048))
    assert [row[0] for row in by_token(shares)] == list(range(batch.num_tokens))
    assert [row[3] != IGNORED for row in by_token(shares)] == batch.labelled.tolist()
    assert batch.labelled.sum() == batch.num_labels > 0


def test_a_token_sees_only_the_past_of_its_own_document():
    visible = visible_positions(torch.tensor([[0, 1, 0, 1]]))[0, 0].int().tolist()
    assert visible == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]


@pytest.mark.parametrize("dp", [2, 3, 4])
def test_every_rank_gets_padding_on_both_sides(dp):
    rows = make_batch(Input(name="padded", side="both", batch_size=16, length=24), MODEL, 0).rows
    assert all({row.pad_left for row in rows[rank::dp]} == {True, False} for rank in range(dp))


def test_one_prompt_is_filled_up_and_is_its_bytes():
    batch = make_batch(Input(name="chat", prompts=((Message(role="user", content="é?"),),)), MODEL, seed=0)
    assert batch.documents[0].ids == (0xC3, 0xA9, 0x3F)
    assert batch.num_tokens >= 256
    assert len({len(document.ids) for document in batch.documents}) > 1


@pytest.mark.parametrize("prompt", ["a", "aaa"])
@pytest.mark.parametrize("settings", [{}, {"rows": "packed", "batch_size": 4}, {"length": 2}])
def test_prompts_that_need_no_attention_are_kept_but_do_not_fill_the_batch(prompt, settings):
    documents = make_batch(Input(name="any", prompts=(prompt,) * 300, **settings), MODEL, seed=0).documents
    assert all(set(document.ids) == {ord("a")} for document in documents[:300])
    assert sum(len(document.ids) for document in documents[300:]) >= 256
