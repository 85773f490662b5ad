from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from runners.confinement import process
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
        ("script: srun torchrun --nproc-per-node 2 train.py", "leave out srun"),
        ("script: SEED=1 python train.py", "Variables go in `env`"),
        ("script: train.py\nfolder: absent", "absent is not a folder"),
        ("extends: hf\nfit: true", "`fit` cuts"),
        ("script: trian.py", "trian.py is not a file"),
        ("script: train.py {modle}", "Did you mean 'model'"),
        ("script: train.py 'open", "No closing quotation"),
        ("script: train.py\nextends: hf", "in place of `extends`"),
        ("script: train.py\nlora: {r: 4}", "`lora` has no effect"),
        ("extends: hf\nobjective: my.loss", "needs `script`"),
        ("extends: hf\nresume_with: --resume", "`resume_with` adds words"),
        ("extends: hf\nignore_critic: true", "`ignore_critic` is about the models of a script"),
        ("script: train.py\nresume_with: --from {scrach}", "resume_with: Unknown placeholder"),
    ],
)
def test_a_mistake_in_the_file_is_named(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


@pytest.mark.parametrize("is_exposed", [False, True])
def test_weights_that_the_kernel_cannot_protect_are_copied(
    tiny_checkpoint, tmp_path, monkeypatch, is_exposed
):
    enforced = Places({tiny_checkpoint.resolve(): is_exposed})
    monkeypatch.setattr(process, "_current", SimpleNamespace(enforced=enforced))
    model = SimpleNamespace(
        miniature=False, is_own=False, adapter=None, traits=SimpleNamespace(vocab_size=257, vision=None)
    )
    folders = [make_model_folder(model, tiny_checkpoint, tmp_path / f"given{rank}") for rank in range(2)]
    (given,) = {(folder / "model.safetensors").resolve() for folder in folders}
    original = tiny_checkpoint / "model.safetensors"
    assert given.read_bytes() == original.read_bytes()
    assert given.samefile(original) != is_exposed


def test_the_byte_tokenizer_fits_the_embedding_and_keeps_any_text(tiny_checkpoint, tmp_path):
    model = SimpleNamespace(
        miniature=False, is_own=False, adapter=None, traits=SimpleNamespace(vocab_size=257, vision=None)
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
