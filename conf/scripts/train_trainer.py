"""transformers' Trainer, under DDP or DeepSpeed. It takes all of the Trainer's own flags."""

import argparse

import torch
from chats import tokenized, zero_config
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--model")
parser.add_argument("--zero", type=int, default=0)
args, flags = parser.parse_known_args()
trainer_parser = HfArgumentParser(TrainingArguments)
if args.zero:
    config = zero_config(args.zero)
    # Without this, `save_model` leaves no weights that `from_pretrained` could load.
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    trainer_parser.set_defaults(deepspeed=config)
(training,) = trainer_parser.parse_args_into_dataclasses(flags)

tokenizer = AutoTokenizer.from_pretrained(args.model)
# Left to itself, `from_pretrained` keeps a bf16 checkpoint in bf16, and the optimizer then has no masters.
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
trainer = Trainer(model, training, DataCollatorForSeq2Seq(tokenizer), train_dataset=tokenized(tokenizer))
trainer.train(training.resume_from_checkpoint)
trainer.save_model()
