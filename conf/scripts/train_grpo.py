"""TRL's GRPOTrainer, which samples with the model that it trains. It takes all of GRPOConfig's flags."""

import argparse

from chats import conversations, zero_config
from datasets import Dataset
from transformers import AutoTokenizer, HfArgumentParser
from trl import GRPOConfig, GRPOTrainer

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--model")
parser.add_argument("--zero", type=int, default=0)
args, flags = parser.parse_known_args()
trainer_parser = HfArgumentParser(GRPOConfig)
trainer_parser.set_defaults(deepspeed=zero_config(args.zero) if args.zero else None)
(training,) = trainer_parser.parse_args_into_dataclasses(flags)
# A random model seldom stops by itself, and completions of one length would not show a wrong mean.
end = AutoTokenizer.from_pretrained(args.model).eos_token_id
training.generation_kwargs = {"sequence_bias": [[[end], 3.0]]}


def early_tokens(completion_ids, **_):
    """A reward that varies even among a random model's completions, so that no advantage is 0."""
    return [-sum(ids) / len(ids) for ids in completion_ids]


data = Dataset.from_list([{"prompt": chat[:1]} for chat in conversations()])
GRPOTrainer(args.model, early_tokens, training, train_dataset=data).train()
