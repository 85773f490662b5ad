"""TRL's SFTTrainer, with or without LoRA. It takes all of SFTConfig's flags, such as --packing."""

import argparse

from chats import conversations, zero_config
from datasets import Dataset
from peft import LoraConfig
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--model")
parser.add_argument("--zero", type=int, default=0)
parser.add_argument("--lora_r", type=int, default=0)
args, flags = parser.parse_known_args()
trainer_parser = HfArgumentParser(SFTConfig)
trainer_parser.set_defaults(deepspeed=zero_config(args.zero) if args.zero else None)
(training,) = trainer_parser.parse_args_into_dataclasses(flags)

data = Dataset.from_list([{"prompt": chat[:1], "completion": chat[1:]} for chat in conversations()])
lora = LoraConfig(r=args.lora_r, target_modules="all-linear") if args.lora_r else None
SFTTrainer(args.model, training, train_dataset=data, peft_config=lora).train()
