"""The examples' data: short conversations whose answers differ widely in length."""

import random

_WORDS = ("amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heron", "inlet", "jade", "kelp")


def conversations(count: int = 128) -> list[list[dict[str, str]]]:
    rng = random.Random(0)
    chats = []
    for number in range(count):
        words = rng.sample(_WORDS, rng.choice([1, 1, 2, 6]))
        question, answer = f"List {number}?", " ".join(words)
        chats.append([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
    return chats


def tokenized(tokenizer) -> list[dict[str, list[int]]]:
    """Only the answers have labels."""
    rows = []
    for chat in conversations():
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    return rows


def zero_config(stage: int) -> dict:
    """A DeepSpeed config for the Trainer, which fills in each `auto`."""
    return {
        "zero_optimization": {"stage": stage, "reduce_bucket_size": "auto", "allgather_bucket_size": 10**7},
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "gradient_clipping": "auto",
        "gradient_accumulation_steps": "auto",
        "train_micro_batch_size_per_gpu": "auto",
    }
