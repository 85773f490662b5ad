"""TRL's DPOTrainer. It takes all of DPOConfig's flags, such as --loss_type."""

import argparse
import itertools

from chats import conversations, zero_config
from datasets import Dataset
from peft import LoraConfig
from transformers import HfArgumentParser
from trl import DPOConfig, DPOTrainer

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--model")
parser.add_argument("--zero", type=int, default=0)
parser.add_argument("--lora_r", type=int, default=0)
args, flags = parser.parse_known_args()
trainer_parser = HfArgumentParser(DPOConfig)
trainer_parser.set_defaults(deepspeed=zero_config(args.zero) if args.zero else None)
(training,) = trainer_parser.parse_args_into_dataclasses(flags)

pairs = itertools.pairwise(conversations())
data = Dataset.from_list([{"prompt": one[:1], "chosen": one[1:], "rejected": two[1:]} for one, two in pairs])
lora = LoraConfig(r=args.lora_r, target_modules="all-linear") if args.lora_r else None
DPOTrainer(args.model, args=training, train_dataset=data, peft_config=lora).train()
