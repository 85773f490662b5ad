"""A user's own loss, as a function of the labelled tokens' log-probabilities."""

import torch
from torch import Tensor

from runners.base.import_path import extend_path, resolve
from runners.errors import UsageError, summarize
from runners.jobs.reference import ReferenceSpec
from runners.models.batch import Batch
from runners.models.training.token_weights import microbatch_tokens
from runners.objective import Scored


def linearise(
    spec: ReferenceSpec, batch: Batch, losses: Tensor, initial_losses: Tensor
) -> tuple[float, Tensor]:
    """The loss, and its derivative by each token's cross entropy. `initial_losses` precede training."""
    name = spec.objective.function
    assert name
    extend_path(spec.plugin_paths, [name])
    losses, labelled = losses.double().requires_grad_(), batch.labelled
    lengths = [len(document.ids) for document in batch.documents]
    by_first_token = {
        int(tokens[0]): Scored(
            ids=document.ids,
            log_probs=-losses[tokens[labelled[tokens]]],
            initial_log_probs=-initial_losses.double()[tokens[labelled[tokens]]],
        )
        for document, tokens in zip(
            batch.documents, torch.arange(batch.num_tokens).split(lengths), strict=True
        )
    }
    microbatches = [
        [by_first_token[token] for token in tokens.tolist() if token in by_first_token]
        for tokens in microbatch_tokens(spec, batch)
    ]
    function = resolve(name)
    try:
        loss = function(microbatches)
        (weights,) = torch.autograd.grad(loss, losses)
    except Exception as error:
        raise UsageError(f"objective: {name} gave no loss to differentiate: {summarize(error)}") from error
    return loss.item(), weights
