"""TRL's DPOTrainer. Its loss is no cross entropy, so its backend file names `dpo_objective.loss`."""

import argparse
import itertools

from chats import conversations, zero_config
from datasets import Dataset
from transformers import HfArgumentParser
from trl import DPOConfig, DPOTrainer

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--model")
parser.add_argument("--zero", type=int, default=0)
args, flags = parser.parse_known_args()
trainer_parser = HfArgumentParser(DPOConfig)
trainer_parser.set_defaults(deepspeed=zero_config(args.zero) if args.zero else None)
(training,) = trainer_parser.parse_args_into_dataclasses(flags)

pairs = itertools.pairwise(conversations())
data = Dataset.from_list([{"prompt": one[:1], "chosen": one[1:], "rejected": two[1:]} for one, two in pairs])
DPOTrainer(args.model, args=training, train_dataset=data).train()
