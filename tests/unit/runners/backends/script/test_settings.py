"""What becomes of a command's outputs, sizes and dtype, and of the folder that it starts in."""

import json
import os
from types import SimpleNamespace

import pytest
import yaml

from runners.backends.script.fitting.settings import Settings
from runners.backends.script.hosting.host import Host
from runners.confinement import process
from runners.confinement.journal import Journal
from runners.declared.commands import Fit, Script, escaped, fill
from runners.jobs.specs import ScriptJob
from runners.jobs.survey import AskedRanks
from runners.layout import parse_layout


@pytest.fixture
def host_of(tmp_path, monkeypatch):
    """A rank's host, in a view of `tmp_path/theirs`."""

    def make(layout="single", fit=None, num_bytes=2):
        script = Script(program="train.py", folder=tmp_path / "theirs")
        script.folder.mkdir(exist_ok=True)
        backend = SimpleNamespace(name="ours", script=script, fit=fit)
        dtype = SimpleNamespace(num_bytes=num_bytes)
        cell = SimpleNamespace(backend=backend, layout=parse_layout(layout), dtype=dtype)
        job = ScriptJob.model_construct(folder=tmp_path / "job", cell=cell, device="cpu")
        job.folder.mkdir()
        for name, value in {"HOME": "/home", "HF_HUB_CACHE": "/cache", "MATRIX_WRITABLE": "/opened"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setattr(process, "_current", SimpleNamespace(journal=Journal(job.folder, 0), refusal=30))
        host = Host(job)
        host.view.make()
        monkeypatch.chdir(job.scratch)
        return host

    return make


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--output_dir /real/run --lr 1", "--output_dir MOVED/real/run --lr 1"),
        ("--save=/real/run --log-file /real/log", "--save=MOVED/real/run --log-file MOVED/real/log"),
        ("run.output_dir=/a ++job.dump_folder=/b", "run.output_dir=MOVED/a ++job.dump_folder=MOVED/b"),
        ("--checkpoint-dir /real --cache_dir /real", "--checkpoint-dir MOVED/real --cache_dir MOVED/real"),
        ("--out ~/run", "--out MOVED/home/run"),
        ("--output_dir /cache/run --cache_dir /cache", "--output_dir MOVED/cache/run --cache_dir /cache"),
        ("--output_dir earlier", "--output_dir MOVEDTHEIRS/earlier"),
        ("--output_dir out --save SCRATCH --log /dev/null --out /opened/file", None),
        ("--data /real --checkpoint /real --load_checkpoint_dir /real --held_out_dir /real /real", None),
        ("--overwrite_output_dir --data /real --batch_size 64 --bf16", None),
    ],
)
def test_outputs_get_an_empty_folder_in_the_scratch_folder(host_of, write, tmp_path, line, expected):
    write("theirs/earlier/checkpoint-9/weights", "")
    host = host_of()

    def words(text):
        text = text.replace("MOVED", "SCRATCH/outside").replace("THEIRS", str(tmp_path / "theirs"))
        return text.replace("SCRATCH", str(host.view.scratch)).split()

    assert Settings(host).in_words(words(line)) == words(expected or line)


@pytest.mark.parametrize(
    ("layout", "num_bytes", "line", "expected"),
    [
        (
            "dp2",
            2,
            "--batch_size 64 --grad-accum 8 --lr 3 --bf16",
            "--batch_size 2 --grad-accum 2 --lr 3 --bf16",
        ),
        ("dp2", 2, "--batch_size=128 --micro_batch_size=4", "--batch_size=8 --micro_batch_size=2"),
        ("tp2", 2, "--tensor-model-parallel-size 8 --nnodes 4", "--tensor-model-parallel-size 2 --nnodes 1"),
        ("single", 2, "model.tp_size=8 trainer.devices=8", "model.tp_size=1 trainer.devices=1"),
        ("dp2", 4, "--bf16 --fp16 True --tf32=true --steps 1", "--fp16 False --tf32=false --steps 1"),
        ("dp2", 4, "--dtype bfloat16 --mixed_precision bf16", "--dtype float32 --mixed_precision no"),
        ("dp2", 4, "--precision bf16-mixed --name bf16", "--precision 32-true --name bf16"),
    ],
)
def test_with_fit_the_words_follow_the_cell(host_of, layout, num_bytes, line, expected):
    assert Settings(host_of(layout, Fit(), num_bytes)).in_words(line.split()) == expected.split()


def test_a_config_file_is_fitted_in_a_copy_with_the_one_that_it_names(host_of, write):
    sizes = {"train_batch_size": 256, "train_micro_batch_size_per_gpu": 32, "gradient_accumulation_steps": 1}
    files = {
        write("theirs/sft.yaml", "deepspeed: conf/ds.json\ndata: rows.json\nlr: 1e-4\ncutoff_len: 4096\n"),
        write("theirs/conf/ds.json", json.dumps(sizes | {"bf16": {"enabled": True}})),
        write("theirs/rows.json", json.dumps({"batch_size": 64})),
    }
    before = {file: file.read_bytes() for file in files}
    scratch = (host := host_of("dp2", Fit(length=128), num_bytes=4)).view.scratch
    assert Settings(host).in_words(["train", "sft.yaml"]) == ["train", "sft.yaml"]
    assert yaml.safe_load((scratch / "sft.yaml").read_text())["cutoff_len"] == 128
    assert "lr: 1e-4\n" in (scratch / "sft.yaml").read_text()
    assert list(json.loads((scratch / "conf/ds.json").read_text()).values()) == [4, 2, 1, {"enabled": False}]
    assert (scratch / "rows.json").is_symlink()
    assert {file: file.read_bytes() for file in files} == before


def test_relative_paths_lead_to_the_users_files(host_of, write):
    write("theirs/data/train.txt", "rows")
    write("beside/more.txt", "more rows")
    write("theirs/checkpoint-500/weights", "")
    for number in range(2001):
        write(f"theirs/many/{number}", "")
    scratch = host_of().view.scratch
    assert (scratch / "data/train.txt").read_text() == "rows"
    assert (scratch / "../beside/more.txt").read_text() == "more rows"
    assert (scratch / "many").is_symlink() and not (scratch / "data").is_symlink()
    assert not os.path.lexists(scratch / "checkpoint-500")


@pytest.mark.parametrize(
    ("asked", "layout"),
    [
        ({}, "single"),
        ({"per_node": 8, "nodes": 4}, "dp2"),
        ({"per_node": 8, "tp": 8}, "tp2"),
        ({"per_node": 8, "nodes": 8, "tp": 4, "pp": 8}, "tp2_pp2_dp2"),
        ({"per_node": 8, "cp": 4}, "dp2_cp2"),
        ({"per_node": 8, "replicas": 2}, "dp4"),
        ({"per_node": 8, "replicas": 8}, "dp2"),
        ({"per_node": 8, "fixed": 3}, "dp3"),
    ],
)
def test_the_fewest_ranks_keep_each_kind_of_splitting(asked, layout):
    assert AskedRanks(**asked).fewest().name == layout


@pytest.mark.parametrize("word", ["{model}", "Q: {question}", "${HOME}", "{{name}}", '{"a": 1}'])
def test_an_escaped_word_stays_as_it_was(word):
    assert fill([escaped(word)], {"model": "ours"}) == [word]
