"""With label smoothing, ms-swift 4.6.0 adds up its microbatches' mean losses."""

import json
import tempfile
from pathlib import Path

from swift import SftArguments, sft_main
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

NUM_ROWS = 4


def write_model_and_data(folder):
    tokens = [*bytes_to_unicode().values(), "<|endoftext|>"]
    tokenizer = Qwen2Tokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[])
    tokenizer.save_pretrained(folder / "model")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = Qwen2Config(vocab_size=len(tokens), num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    rows = ({"query": f"{row} + 1?", "response": f"{row + 1}."} for row in range(NUM_ROWS))
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))


def gradient_norm(folder, smoothing, num_microbatches):
    """Of one step on all the rows."""
    arguments = SftArguments(
        model=str(folder / "model"),
        model_type="qwen2",
        template="qwen",
        dataset=[str(folder / "data.jsonl")],
        output_dir=str(folder / f"out_{smoothing}_{num_microbatches}"),
        tuner_type="full",
        per_device_train_batch_size=NUM_ROWS // num_microbatches,
        gradient_accumulation_steps=num_microbatches,
        label_smoothing_factor=smoothing,
        max_steps=1,
        fp16=False,
        use_cpu=True,
        check_model=False,
        dataloader_num_workers=0,
        report_to=["none"],
    )
    return sft_main(arguments)["log_history"][0]["grad_norm"]


with tempfile.TemporaryDirectory() as name:
    write_model_and_data(folder := Path(name))
    plain, smoothed = (
        gradient_norm(folder, factor, 4) / gradient_norm(folder, factor, 1) for factor in (0.0, 0.1)
    )
print(
    f"gradient of 4 microbatches over that of 1: right: 1.000  plain: {plain:.3f}  smoothed: {smoothed:.3f}"
)
