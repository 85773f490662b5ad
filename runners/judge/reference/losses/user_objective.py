"""A loss that is a function of the labelled tokens' log-probabilities: the user's own, or one of TRL's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from runners.base.import_path import extend_path, resolve
from runners.errors import UsageError, summarize
from runners.jobs.reference import ReferenceSpec
from runners.judge.reference.losses.formulas import formula_loss
from runners.models.batch import IGNORED, Batch, Row
from runners.models.training.token_weights import microbatch_tokens
from runners.objective import IS_TOKEN, Scored


@dataclass(frozen=True)
class Scores:
    """Of each token, as [tokens]."""

    losses: Tensor  # its cross entropy
    logsumexp: Tensor


def linearise(
    spec: ReferenceSpec, batch: Batch, scores: Scores, initial_losses: Tensor
) -> tuple[float, Scores]:
    """The loss, and its derivative by each score. `initial_losses` precede training."""
    leaves = [values.double().clone().requires_grad_() for values in (scores.losses, scores.logsumexp)]
    by_first_token = dict(_documents(batch, Scores(*leaves), initial_losses.double()))
    microbatches = [
        [by_first_token[token] for token in tokens.tolist() if token in by_first_token]
        for tokens in microbatch_tokens(spec, batch)
    ]
    if spec.objective.formula:
        loss = formula_loss(spec.objective.formula, microbatches)
        return loss.item(), _derivatives(loss, leaves)
    name = spec.objective.function
    assert name
    extend_path(spec.plugin_paths, [name])
    function = resolve(name)
    try:
        loss = function(microbatches)
        return loss.item(), _derivatives(loss, leaves)
    except Exception as error:
        what = f"objective: {name} gave no loss to differentiate: {summarize(error)}"
        if isinstance(error, KeyError):
            what += f". The batch's fields are: {', '.join(batch.rows[0].fields) or 'none'}"
        raise UsageError(what) from error


def _derivatives(loss: Tensor, leaves: Sequence[Tensor]) -> Scores:
    return Scores(*torch.autograd.grad(loss, leaves, materialize_grads=True))


def _documents(batch: Batch, scores: Scores, initial_losses: Tensor) -> Iterator[tuple[int, Scored]]:
    """Each with the number of its first token."""
    labelled, first = batch.labelled, 0
    # A label is usually the row's next token. Labels that were shifted beforehand reach the row's end.
    ahead = 0 if any(map(_ends_in_a_label, batch.rows)) else 1
    for row in batch.rows:
        fields = {name: torch.tensor(values, dtype=torch.float64) for name, values in row.fields.items()}
        lengths = [len(document.ids) for document in row.documents]
        is_token = fields.get(IS_TOKEN, torch.ones(sum(lengths)))
        columns = is_token.nonzero()[:, 0] + ahead - len(is_token)
        for document, own_columns in zip(row.documents, columns.split(lengths), strict=False):
            tokens = torch.arange(first, first + len(document.ids))
            kept = tokens[labelled[tokens]]
            scored = Scored(
                ids=document.ids,
                log_probs=-scores.losses[kept],
                initial_log_probs=-initial_losses[kept],
                logsumexp=scores.logsumexp[kept],
                fields=fields,
                columns=own_columns[labelled[tokens]],
            )
            yield first, scored
            first += len(document.ids)


def _ends_in_a_label(row: Row) -> bool:
    return bool(row.documents) and row.documents[-1].labels[-1] != IGNORED
