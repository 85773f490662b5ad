"""`matrix.check`, and backend files that hold a launch command, in a folder as a user has it."""

import io
import json
import random
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout

import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from matrix import check, cli
from matrix.config.files.paths import CONF
from matrix.running.interrupts import exit_code_of
from tests.conftest import PLANTED
from tests.support.runs import Run

SECRET = "hf_" + "aB3" * 12
JOB = """#!/bin/bash
set -euo pipefail
export WANDB_MODE=online PYTHONPATH=$PWD
cd FOLDER
mkdir -p logs FOLDER/../absent/runs
GPUS=$(python count.py)
PYTHONPATH=. torchrun --nproc-per-node "$GPUS" --nnodes 2 train.py "$@" > logs/run.log &
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """The checkpoint has a 7B model's config and a tokenizer of its own, and no weights."""
    folder = tmp_path_factory.mktemp("theirs")
    draw, letters = random.Random(0), "abcdefgh"
    words = ["".join(draw.choices(letters, k=4)) for _ in range(300)]
    lines = [" ".join(draw.choices(words, k=40)) for _ in range(200)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "models/big")
    config = yaml.safe_load((CONF / "model/qwen2-7b.yaml").read_text())["config"]
    config |= {"model_type": "llama", "vocab_size": 448, "bos_token_id": 0, "eos_token_id": 0}
    files = {
        "models/big/config.json": json.dumps(config),
        "data/lines.txt": "\n".join(lines),
        "sft.yaml": "model: models/big\nbatch_size: 4\ngradient_accumulation_steps: 8\n",
        "logs/history.txt": "an earlier run\n",
        "logs/run.log": "its log\n",
        "job.sh": JOB.replace("FOLDER", str(folder)),
        "count.py": "import torch\nprint(torch.cuda.device_count() or 8)\n",
        "accelerate.yaml": "distributed_type: MULTI_GPU\nnum_processes: 8\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    shutil.copy(PLANTED / "scripts/launched.py", folder / "train.py")
    return folder


@pytest.fixture(scope="module")
def run_check(theirs, warm_commands, tmp_path_factory):
    def run(settings, *command, out=None):
        out = out or tmp_path_factory.mktemp("out")
        stdout, stderr, before = io.StringIO(), io.StringIO(), contents(theirs)
        with (
            warm_commands.launcher() as launcher,
            chdir(theirs),
            redirect_stdout(stdout),
            redirect_stderr(stderr),
        ):
            code = exit_code_of(
                lambda: check.main([*settings.split(), f"out={out}", "--", *command], launcher)
            )
        assert contents(theirs) == before
        return Run(code, stdout.getvalue(), stderr.getvalue(), out)

    return run


@pytest.fixture(scope="module")
def healthy(run_check):
    return run_check(
        "checks=[weights,grads]",
        "bash",
        "job.sh",
        "--hub_token",
        SECRET,
        "--prompt",
        "Q: {text}",
        "--input_key=question",
    )


def test_a_job_script_gets_its_verdict_on_two_ranks_in_both_dtypes(healthy):
    assert healthy.code == 0, healthy.stderr + healthy.stdout
    cells = {(row["layout"], row["dtype"], row["status"]) for row in healthy.rows}
    assert cells == {("dp2", "fp32", "pass"), ("dp2", "bf16", "pass")}
    assert "cut from 16 ranks" in healthy.stderr
    assert "batch_size from 4 to 2" in healthy.stdout


def test_the_script_has_its_real_tokenizer_and_its_own_words(healthy):
    log = healthy.out / "cells" / healthy.result(dtype="fp32")["id"] / "rank1.log"
    assert "the tokenizer has 400 tokens, and the prompt is Q: {text}" in log.read_text()


def test_a_secret_stays_out_of_the_files_that_repeat_the_check(healthy):
    assert not any(SECRET.encode() in (data or b"") for data in contents(healthy.out).values())
    assert "with MATRIX_SECRET_1 set" in healthy.stdout
    assert "--input_key=question" in (healthy.out / "conf/backend/command.yaml").read_text()


def test_the_written_files_repeat_the_check(healthy, theirs, warm_commands, tmp_path, monkeypatch):
    monkeypatch.setenv("MATRIX_SECRET_1", SECRET)
    words = ["--config-dir", str(healthy.out / "conf"), "+sweep=check", "dtype=fp32", "checks=[grads]"]
    with warm_commands.launcher() as launcher, chdir(theirs):
        (result,) = cli.execute([*words, f"out={tmp_path}"], launcher).report.results
    assert result.checks[0].ratio == pytest.approx(
        float(healthy.row("grads", dtype="fp32")["ratio"]), rel=0.01
    )


def test_an_edited_file_is_not_replaced(healthy, run_check, tmp_path):
    shutil.copytree(healthy.out / "conf", tmp_path / "conf")
    with (tmp_path / "conf/backend/command.yaml").open("a") as file:
        file.write("objective: recorded\n")
    run = run_check("", "python", "train.py", out=tmp_path)
    assert run.code == 2 and "would be overwritten" in run.stderr


def test_a_fault_fails_with_its_cause(run_check):
    run = run_check("checks=[grads]", "python", "train.py", "--habit", "undivided", "--dtype", "float32")
    assert run.code == 1
    assert (
        "3 × expected, which is the number of accumulation steps"
        in run.row("grads", layout="single")["reason"]
    )


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        (["ls", "data"], 1, "| lines.txt\nNO VERDICT: the command ended, and trained no"),
        (
            ["python", "train.py", "--config", "absent.yaml"],
            1,
            "NO VERDICT: the script raised FileNotFoundError",
        ),
        (["python", "absent.py"], 2, "absent.py is not a file"),
        (["no-such-launcher", "train"], 2, "no-such-launcher is not a program on PATH"),
        (["srun", "python", "train.py"], 2, "Leave out srun"),
        ([], 2, "Give your launch command after --"),
    ],
)
def test_a_command_that_trains_nothing_gets_its_cause(run_check, command, code, message):
    run = run_check("", *command)
    assert run.code == code
    assert message in run.stderr


@pytest.mark.parametrize(
    "commands",
    [
        {
            "accelerate": "accelerate launch --config_file accelerate.yaml train.py",
            "deepspeed": "deepspeed train.py",
        },
        pytest.param(
            {
                "old_launcher": "python -m torch.distributed.launch --nproc_per_node 8 train.py",
                "spawn": "train.py --habit spawn --world_size 2",
                "subprocess": "train.py --habit subprocess",
                "system": "train.py --habit system",
                "exec": "train.py --habit exec",
                "from_scratch": "train.py --habit from_scratch",
            },
            marks=pytest.mark.trainers,
        ),
    ],
)
def test_a_backend_file_takes_a_launch_command_with_no_placeholder(
    commands, theirs, backend_folder, run_matrix
):
    folder = backend_folder(
        {name: {"script": line, "folder": str(theirs)} for name, line in commands.items()}
    )
    before = contents(theirs)
    run = run_matrix(
        "--config-dir", folder, f"backend={','.join(commands)}", "layout=dp2", "checks=[weights,grads]"
    )
    assert (run.code, {row["status"] for row in run.rows}) == (0, {"pass"}), run.stdout
    assert contents(theirs) == before


@pytest.mark.trainers
@pytest.mark.parametrize("habit", ["spawn --world_size 8", "by_hand", "exec"])
def test_ranks_that_a_script_starts_itself_are_found_and_cut(run_check, habit):
    run = run_check("checks=[grads]", "python", "train.py", "--dtype", "float32", "--habit", *habit.split())
    assert run.code == 0, run.stderr + run.stdout
    assert run.statuses(layout="dp2", dtype="fp32") == {"grads": "pass"}
