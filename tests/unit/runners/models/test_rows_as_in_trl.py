"""A file's rows become the tokens and labels that the installed TRL makes of them."""

import json
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import trl
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from matrix.config.data.input_file import from_path
from matrix.planning.models import hub
from runners.models.inputs.job import make_batch


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return [user("Add."), assistant("", tool_calls=[call]), {"role": "tool", "content": "3"}, assistant("3.")]


TALK = [user("Hi"), assistant("Hello."), user("2+2?"), assistant("Four.")]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"a": {"default": None}}}}
IDS = list(range(100, 108))
ROWS = {
    "text": [{"text": "The sky is blue."}, {"text": " Ended.<|im_end|>"}],
    "completion": [
        {"prompt": "The sky is", "completion": " blue."},
        {"prompt": "Tokens mer", "completion": "ge here"},
        {"prompt": "Say nothing.", "completion": ""},
        {"prompt": "Again", "completion": "Again"},
    ],
    "messages": [{"messages": TALK}, {"messages": TALK[:3]}],
    "chat completion": [
        {"prompt": TALK[:3], "completion": TALK[3:]},
        {"prompt": TALK[:2], "completion": TALK[1:2]},
        {"prompt": TALK[:1], "completion": TALK[1:]},
    ],
    "template options": [
        {"prompt": TALK[:1], "completion": TALK[1:2], "chat_template_kwargs": {"enable_thinking": thinks}}
        for thinks in (True, False)
    ],
    "tools": [
        {"messages": calling({"a": 1, "b": None}), "tools": [TOOL]},
        {"messages": calling('{"a":1}'), "tools": [TOOL, {"type": "function", "function": {"name": "sub"}}]},
        {"messages": [user("Why?"), assistant("So.", reasoning_content="Hm.")], "tools": []},
    ],
    "assistant masks": [{"input_ids": IDS, "assistant_masks": [0, 0, 1, 1, 0, 0, 1, 1]}],
    "both masks": [
        {"input_ids": IDS, "assistant_masks": [0, 0, 1, 1, 0, 0, 1, 1], "completion_mask": [0] * 4 + [1] * 4}
    ],
    "labels": [{"input_ids": IDS, "labels": [-100, *IDS[1:]], "assistant_masks": [0] * 7 + [1]}],
}
SETTINGS = {"both masks": {"completion_only_loss": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A real tokenizer, with Qwen3's chat template: it has tools, reasoning and options."""
    source = hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", None, with_weights=True, with_code=False)
    tokenizer, folder = AutoTokenizer.from_pretrained(source), tmp_path_factory.mktemp("model")
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    tokenizer.save_pretrained(folder)
    traits = SimpleNamespace(vocab_size=49152, max_positions=8192, vision=None)
    return SimpleNamespace(
        name="smol", miniature=False, folder=folder, trust_remote_code=False, traits=traits
    )


@pytest.fixture
def trainer_of(model, tmp_path):
    def make(path, **settings):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
        return trl.SFTTrainer(
            LlamaForCausalLM(LlamaConfig(vocab_size=49152, **sizes)),
            trl.SFTConfig(str(tmp_path / "out"), use_cpu=True, bf16=False, report_to="none", **settings),
            train_dataset=datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "cache")),
            processing_class=AutoTokenizer.from_pretrained(model.folder),
        )

    return make


def ours(path, model, num_rows):
    return make_batch(from_path(str(path)).drawn(0, None, batch_size=num_rows), model, 0)


def as_pairs(batch):
    return [(list(document.ids), list(document.labels[:-1])) for document in batch.documents]


@pytest.mark.parametrize("shape", ROWS)
def test_tokens_and_labels(model, trainer_of, write, shape):
    path = write("rows.jsonl", "\n".join(map(json.dumps, ROWS[shape])))
    theirs = trainer_of(path, **SETTINGS.get(shape, {})).train_dataset
    assert len(theirs) == len(ROWS[shape])
    assert as_pairs(ours(path, model, len(theirs))) == [
        (row["input_ids"], row["labels"][1:]) for row in theirs
    ]


def test_assistant_only_loss_labels_the_same_words(model, trainer_of, write):
    path = write("rows.jsonl", json.dumps({"messages": TALK[:2]}))
    trainer = trainer_of(path, assistant_only_loss=True)
    (document,) = ours(write("mine.yaml", "file: rows.jsonl\nassistant_only_loss: true"), model, 1).documents
    (theirs,) = trainer.train_dataset
    assert list(document.ids) == theirs["input_ids"]
    # TRL's copy of the template also labels the line break after the turn's closing token.
    assert list(document.labels[:-2]) == theirs["labels"][1:-1]


def test_what_trl_packed_and_saved_gives_the_batch_of_its_collator(model, trainer_of, write, tmp_path):
    rows = [{"prompt": f"After {n} comes" + " then" * (n % 3), "completion": f" {n + 1}."} for n in range(12)]
    trainer = trainer_of(write("rows.json", json.dumps(rows)), packing=True, max_length=32)
    trainer.train_dataset.save_to_disk(tmp_path / "saved")
    batch = ours(tmp_path / "saved", model, len(trainer.train_dataset))
    assert batch.packed
    assert len(batch.rows) < len(batch.documents) == 12
    rows = batch.packed_microbatches(0, 1, len(batch.rows), 1)
    for mine, row in zip(rows, trainer.train_dataset, strict=True):
        theirs = trainer.data_collator([row])
        assert mine.input_ids.tolist() == theirs["input_ids"].tolist()
        assert mine.position_ids.tolist() == theirs["position_ids"].tolist()
        assert mine.labels[:, :-1].tolist() == theirs["labels"][:, 1:].tolist()
