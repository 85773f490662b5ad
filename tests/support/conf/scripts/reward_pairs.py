"""TRL's RewardTrainer, with margins. It takes RewardConfig's flags."""

import itertools
import sys

from datasets import Dataset
from rows import documents
from transformers import HfArgumentParser
from trl import RewardConfig, RewardTrainer

folder, *flags = sys.argv[1:]
usual = ["--per_device_train_batch_size", "4", "--gradient_accumulation_steps", "2", "--output_dir", "out"]
(training,) = HfArgumentParser(RewardConfig).parse_args_into_dataclasses([*usual, *flags])
pairs = itertools.pairwise(row["input_ids"] for row in documents())
rows = [{"chosen_ids": one, "rejected_ids": two, "margin": len(one) / 30} for one, two in pairs]
RewardTrainer(folder, training, train_dataset=Dataset.from_list(rows)).train()
