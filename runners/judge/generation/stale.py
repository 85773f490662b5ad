"""Names the tensor that an update left out, in a sampler that does not show its weights."""

from collections import defaultdict

from runners.judge.generation.rollouts import Scoring
from runners.models.checkpoint.source import Source
from runners.observe.sink import Sink

_NUM_SUSPECTS = 6


def find_stale(scoring: Scoring, before: Source) -> str | None:
    """The tensor or module that, at its values from `before`, explains what the sampler gave."""
    model, after = scoring.model, scoring.source
    for suspect in _suspects(scoring, before):
        names = [name for name in after.trained if f"{name}.".startswith(f"{suspect}.")]
        model.set_weights({name: before.read(name) for name in names})
        is_found = scoring.is_explained_by(model)
        model.set_weights({name: after.read(name) for name in names})
        if is_found:
            return suspect
    return None


def _suspects(scoring: Scoring, before: Source) -> list[str]:
    """One backward pass gives, to first order, the share of the error that each stale tensor would make."""
    errors = scoring.by_token(scoring.errors)
    if not errors.isfinite().all():
        return []
    weights = -errors / errors.square().sum()  # of cross entropies, which are minus log p
    scoring.model.backward(scoring.batch, Sink(()), scoring.routing, weights=weights)
    shares: dict[str, float] = defaultdict(float)
    for name in scoring.source.trained:
        change = before.read(name).double() - scoring.source.read(name).double()
        share = (scoring.model.gradients.pop(name).cpu() * change).sum().item()
        parts = name.split(".")
        for length in range(len(parts), 1, -1):  # a server fuses a module's tensors, and so may miss them all
            shares[".".join(parts[:length])] += share
    return sorted(shares, key=lambda name: abs(shares[name] - 1))[:_NUM_SUSPECTS]
