"""An example of an `objective`: DPO's loss (Rafailov et al., 2023), for a trainer that is not TRL's."""

import torch
import torch.nn.functional as F

BETA = 0.1


def loss(microbatches):
    """A microbatch has its chosen answers first, and then its rejected ones in the same order."""
    margins = []
    for documents in microbatches:
        rewards = torch.stack([(each.log_probs - each.initial_log_probs).sum() for each in documents])
        chosen, rejected = rewards.chunk(2)
        margins.append(chosen - rejected)
    return -F.logsigmoid(BETA * torch.cat(margins)).mean()
