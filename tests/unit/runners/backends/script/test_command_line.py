from types import SimpleNamespace

import pytest
from runners.backends.script.hosting.launch import _with_found_paths
from transformers import AutoTokenizer

from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from runners.backends.script.hosting.outputs import Outputs
from runners.confinement import process
from runners.confinement.journal import Journal
from runners.confinement.places import Places
from runners.errors import UsageError
from runners.models.checkpoint.model_folder import make_model_folder


@pytest.fixture
def load(write, tmp_path):
    def load_text(text):
        write("train.py", "import os\nfrom trl.trainer import x\ndef later():\n    import peft\n")
        write("backend/ours.yaml", text)
        return load_backend(Catalog([tmp_path]), "ours")

    return load_text


@pytest.mark.parametrize(
    "line",
    [
        "train.py --model {model} --name 'a b'",
        "python3 -u train.py --model {model} --name 'a b'",
        "|\n  train.py \\\n    --model {model} \\\n    --name 'a b'\n",
        "[train.py, --model, '{model}', --name, a b]",
    ],
)
def test_a_command_line_is_read_however_it_is_written(load, tmp_path, line):
    backend = load(f"script: {line}")
    assert backend.script.program == str(tmp_path / "train.py")
    assert backend.script.arguments == ("--model", "{model}", "--name", "a b")
    assert backend.packages == ("trl",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("script: torchrun --nproc-per-node 2 train.py", "launches the ranks itself"),
        ("script: trian.py", "trian.py is not a file"),
        ("script: train.py {modle}", "Did you mean 'model'"),
        ("script: train.py 'open", "No closing quotation"),
        ("script: train.py\nextends: hf", "in place of `extends`"),
        ("script: train.py\nlora: {r: 4}", "`lora` has no effect"),
        ("extends: hf\nobjective: my.loss", "needs `script`"),
        ("extends: hf\nresume_with: --resume", "`resume_with` adds words"),
        ("script: train.py\nresume_with: --from {scrach}", "resume_with: Unknown placeholder"),
    ],
)
def test_a_mistake_in_the_file_is_named(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


def test_inputs_are_found_in_the_config_folder_and_outputs_are_not(write, tmp_path):
    write("data/train.jsonl", "")
    write("out/model.safetensors", "")
    words = [
        "--data",
        "data",
        "--config=data/train.jsonl",
        "--output_dir",
        "out",
        "--save-path=out",
        "--lr",
        "1",
    ]
    found = ["--data", f"{tmp_path}/data", f"--config={tmp_path}/data/train.jsonl", *words[3:]]
    assert _with_found_paths(words, tmp_path) == found


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--output_dir /real/run --lr 1", "--output_dir MOVED/real/run --lr 1"),
        ("--save=/real/run --log-file /real/log", "--save=MOVED/real/run --log-file MOVED/real/log"),
        ("run.output_dir=/a ++job.dump_folder=/b", "run.output_dir=MOVED/a ++job.dump_folder=MOVED/b"),
        ("--checkpoint-dir /real --cache_dir /real", "--checkpoint-dir MOVED/real --cache_dir MOVED/real"),
        ("--out ~/run", "--out MOVED/home/run"),
        ("--output_dir /cache/run --cache_dir /cache", "--output_dir MOVED/cache/run --cache_dir /cache"),
        ("--output_dir out --save SCRATCH --log /dev/null --out /opened/file", None),
        ("--data /real --checkpoint /real --load_checkpoint_dir /real --held_out_dir /real /real", None),
        ("--overwrite_output_dir --data /real", None),
    ],
)
def test_outputs_outside_the_scratch_folder_are_moved_into_it(tmp_path, monkeypatch, line, expected):
    for name, value in {"HOME": "/home", "HF_HUB_CACHE": "/cache", "MATRIX_WRITABLE": "/opened"}.items():
        monkeypatch.setenv(name, value)

    def words(text):
        return text.replace("MOVED", "SCRATCH/outside").replace("SCRATCH", str(tmp_path)).split()

    outputs = Outputs(tmp_path, SimpleNamespace(journal=Journal(tmp_path, 0)))
    assert list(outputs.in_arguments(words(line))) == words(expected or line)


@pytest.mark.parametrize("is_exposed", [False, True])
def test_weights_that_the_kernel_cannot_protect_are_copied(
    tiny_checkpoint, tmp_path, monkeypatch, is_exposed
):
    enforced = Places({tiny_checkpoint.resolve(): is_exposed})
    monkeypatch.setattr(process, "_current", SimpleNamespace(enforced=enforced))
    model = SimpleNamespace(
        miniature=False, is_own=False, adapter=None, traits=SimpleNamespace(vocab_size=257)
    )
    folders = [make_model_folder(model, tiny_checkpoint, tmp_path / f"given{rank}") for rank in range(2)]
    (given,) = {(folder / "model.safetensors").resolve() for folder in folders}
    original = tiny_checkpoint / "model.safetensors"
    assert given.read_bytes() == original.read_bytes()
    assert given.samefile(original) != is_exposed


def test_the_byte_tokenizer_fits_the_embedding_and_keeps_any_text(tiny_checkpoint, tmp_path):
    model = SimpleNamespace(
        miniature=False, is_own=False, adapter=None, traits=SimpleNamespace(vocab_size=257)
    )
    tokenizer = AutoTokenizer.from_pretrained(make_model_folder(model, tiny_checkpoint, tmp_path))
    assert len(tokenizer) == 257
    text = "naïve 日本 \n"
    assert tokenizer.encode(text) == list(text.encode())
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok"}]
    encoded = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
    answer = [
        token for token, flag in zip(encoded["input_ids"], encoded["assistant_masks"], strict=True) if flag
    ]
    assert answer == [*b"ok", tokenizer.eos_token_id]
    assert not (tiny_checkpoint / "tokenizer.json").exists()
