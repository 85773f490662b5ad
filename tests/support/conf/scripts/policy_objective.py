"""The loss of policy_loop.py, from the batch's fields and the logits' logsumexp."""

import torch


def loss(microbatches):
    (documents,) = microbatches
    gains = [one.at_labels("weights") * one.fields["advantages"] * one.log_probs for one in documents]
    return -torch.cat(gains).mean() + 0.01 * torch.cat([one.logsumexp for one in documents]).square().mean()
