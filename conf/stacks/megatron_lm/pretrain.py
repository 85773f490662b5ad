"""Drives Megatron-LM's trainer, which takes all its usual flags. No wheel has its pretrain_gpt.py."""

import re
import sys
from functools import partial

import torch
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.utils import get_ltor_masks_and_position_ids


class Documents(torch.utils.data.Dataset):
    """Rows of random documents of unequal lengths, each of which ends with the token 0."""

    def __init__(self, num_rows):
        self.num_rows = num_rows

    def __len__(self):
        return self.num_rows

    def __getitem__(self, index):
        args, generator = get_args(), torch.Generator().manual_seed(int(index))
        ids = torch.randint(1, args.vocab_size, (args.seq_length + 1,), generator=generator)
        ids[torch.rand(len(ids), generator=generator) < 0.1] = 0
        return {"ids": ids}


def datasets(sizes, vp_stage=None):
    return Documents(sizes[0]), None, None


def forward_step(data, model):
    args, ids = get_args(), next(data)["ids"].cuda()
    tokens, labels = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
    mask, has_label, positions = get_ltor_masks_and_position_ids(
        tokens, 0, 0, args.reset_position_ids, args.reset_attention_mask, args.eod_mask_loss, False
    )
    return model(tokens, positions, mask, labels=labels), partial(summed_loss, has_label)


def summed_loss(has_label, losses):
    total, count = (losses.float() * has_label).sum(), has_label.sum().int()
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def as_switches(words):
    """A placeholder gives a value, so `--bf16=true` stands for the switch, and `--bf16=false` for none."""
    return [re.sub("=(true|1)$", "", word) for word in words if not word.endswith(("=false", "=0"))]


if __name__ == "__main__":
    datasets.is_distributed = True  # every rank draws the same rows, so none need be broadcast
    sys.argv = as_switches(sys.argv)
    args = parse_and_validate_args()
    pretrain(
        pretrain_cfg_container_from_args(args, gpt_config_from_args(args)),
        datasets,
        ModelType.encoder_or_decoder,
        forward_step,
    )
