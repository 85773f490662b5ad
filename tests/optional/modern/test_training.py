"""Megatron's prediction head, its routers' losses and bias, and its Muon, under layouts and with faults."""

import fnmatch
import json
import re
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from matrix.config.backend.kernels import BUILT_PYTHON
from tests.conftest import ROOT

pytestmark = pytest.mark.modern


@pytest.fixture(scope="module")
def sweep(run_matrix):
    return run_matrix("+sweep=modern_training", "timeout=900")


def test_the_sweep_meets_only_the_known_faults(sweep):
    assert sweep.code == 0, sweep.stdout
    found = {(row["backend"], row["layout"]) for row in sweep.select(status="xfail")}
    known = {
        ("megatron_seq_aux", "tp2_sp"),
        ("megatron_global_aux", "dp2_ep2"),
        ("megatron_router_bias", "dp2_ep2"),
        ("megatron_muon", "tp2"),
    }
    assert found == known


def test_muon_under_tp_is_named(sweep):
    row = sweep.row("step", backend="megatron_muon", layout="tp2")
    assert row["status"] == "xfail" and "runs on each shard alone" in row["reason"]


@pytest.mark.parametrize(
    ("cell", "where", "cause"),
    [
        ("backend=head_counts_before_shift dtype=bf16 checks=[loss]", "model.layers.5", "count of labels"),
        ("backend=no_router_z_loss model=mixtral checks=[grads]", "*.mlp.gate.weight", "its gradient"),
        ("backend=balances_microbatch model=mixtral checks=[grads]", "*.mlp.gate.weight", "its gradient"),
        ("backend=favours_busy_experts model=glm4_moe checks=[step]", "*_correction_bias", "updates away"),
        ("backend=muon_overshoots checks=[step]", "*.weight", "1.2 × expected"),
    ],
)
def test_a_planted_fault_is_named_at_its_place(run_planted, cell, where, cause):
    (row,) = run_planted([cell]).rows
    assert row["status"] == "fail"
    assert fnmatch.fnmatchcase(row["where"], where)
    assert cause in row["reason"]


def test_a_users_file_is_told_of_the_padding_in_its_head(run_matrix, backend_folder):
    folder = backend_folder({"own": {"extends": "megatron_mtp", "options": {"moe_z_loss_coeff": 0.01}}})
    (row,) = run_matrix(
        "--config-dir", folder, "backend=own", "model=mixtral", "input=padded", "checks=[grads]"
    ).rows
    assert row["status"] == "fail"
    assert "The check passes with its workaround" in row["reason"]
    assert "accept_faults: [head_padding]" in row["reason"]


def test_a_stored_head_is_used_and_half_of_one_is_refused(run_matrix, tiny_checkpoint, tmp_path):
    weights = load_file(tiny_checkpoint / "model.safetensors")
    width = json.loads((tiny_checkpoint / "config.json").read_text())["hidden_size"]
    head = {
        name.replace(".1.", ".2."): 2 * weight for name, weight in weights.items() if ".layers.1." in name
    }
    around = {
        f"model.layers.2.{norm}.weight": torch.ones(width) for norm in ("enorm", "hnorm", "shared_head.norm")
    }
    around["model.layers.2.eh_proj.weight"] = torch.eye(width).repeat(1, 2)
    runs = {}
    for name, tensors in {"whole": head | around, "half": head}.items():
        folder = shutil.copytree(tiny_checkpoint, tmp_path / name)
        save_file(weights | tensors, folder / "model.safetensors", metadata={"format": "pt"})
        runs[name] = run_matrix(f"model={folder}", "backend=megatron_mtp", "checks=[weights,grads]")
    assert runs["whole"].statuses() == {"weights": "pass", "grads": "pass"}, runs["whole"].stdout
    assert "stores tensors that its config does not use" not in runs["whole"].stdout
    assert runs["half"].code
    assert "has no model.layers.2.eh_proj.weight" in runs["half"].stdout


def test_a_users_file_is_told_of_muon_on_the_heads_embedding(run_matrix, backend_folder):
    folder = backend_folder({"own": {"extends": "megatron_muon_whole", "options": {"mtp_num_layers": 1}}})
    (row,) = run_matrix("--config-dir", folder, "backend=own", "layout=pp2", "checks=[step]").rows
    assert (row["status"], row["where"]) == ("fail", "model.embed_tokens.weight")
    assert "accept_faults: [head_embedding]" in row["reason"]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("megatron_muon_tp", r"default: 0\.[1-9]\d*  duplicated: 0.000"),
        ("megatron_muon_head", r"Muon: 0\.[1-9]\d*  Adam: 0.000"),
    ],
)
def test_a_script_shows_its_fault_of_muon(name, shown):
    script = ROOT / "examples" / "engine_faults" / f"{name}.py"
    done = subprocess.run([BUILT_PYTHON, script], capture_output=True, text=True)
    assert re.search(shown, done.stdout), done.stderr
