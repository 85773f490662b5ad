import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from runners.backends.script.passes.rows import Inputs, shifted, targets_from_gradient
from runners.models.batch import IGNORED, Batch, Document, Row, visible_positions

DOCUMENTS = st.lists(st.integers(1, 9), min_size=2, max_size=5).map(lambda ids: Document.labelled_from(ids))


def documents_of(arguments, labels):
    rows = Inputs.of(arguments).rows(labels, 0, 0)
    return [(document.ids, document.labels) for row in rows for document in row.documents]


@given(st.lists(st.tuples(DOCUMENTS, st.booleans()), min_size=1, max_size=4), st.booleans())
def test_padded_rows_give_back_their_documents(rows, with_positions):
    batch = Batch(rows=[Row(documents=[document], pad_left=left) for document, left in rows])
    (laid,) = batch.microbatches()
    arguments = {"input_ids": laid.input_ids, "attention_mask": laid.attention_mask}
    arguments |= {"position_ids": laid.position_ids} if with_positions else {}
    assert documents_of(arguments, laid.labels) == [(each.ids, each.labels) for each in batch.documents]


@given(st.lists(DOCUMENTS, min_size=1, max_size=4))
def test_every_way_to_mark_packed_documents_reads_alike(documents):
    (laid,) = Batch(rows=[Row(documents=documents)], packed=True).microbatches()
    visible = visible_positions(laid.position_ids)
    for marks in (
        {"position_ids": laid.position_ids},
        {"position_ids": laid.position_ids, "attention_mask": torch.ones_like(laid.input_ids)},
        {"attention_mask": (laid.position_ids == 0).cumsum(-1)},
        {"attention_mask": visible},
        {"attention_mask": torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)},
        {"cu_seq_lens_q": torch.tensor([0, *(len(each.ids) for each in documents)]).cumsum(0)},
    ):
        found = documents_of({"input_ids": laid.input_ids, **marks}, laid.labels)
        assert found == [(each.ids, each.labels) for each in documents]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weight", [1.0, -0.01])
def test_the_gradient_at_the_logits_shows_the_labels(dtype, weight):
    generator = torch.Generator().manual_seed(0)
    ids, logits = torch.randint(50, (3, 9), generator=generator), torch.randn(3, 9, 50, generator=generator)
    labels = shifted(ids)
    labels[0, :4], labels[1, -1] = IGNORED, 7  # a prompt, and a label from beyond the row
    logits[2, 3, labels[2, 3]] = 40  # so certain that its own column of the gradient is 0
    logits = logits.to(dtype).requires_grad_()
    (weight * F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())).backward()
    assert targets_from_gradient(logits.grad, shifted(ids)).equal(labels)


def test_a_negative_position_is_padding():
    positions = torch.tensor([[0, 1, -1, 0, 1, -1]])
    inputs = Inputs.of({"input_ids": torch.arange(6)[None], "position_ids": positions})
    (row,) = inputs.rows(inputs.next_ids, rank=0, microbatch=0)
    assert [list(document.ids) for document in row.documents] == [[0, 1], [3, 4]]
