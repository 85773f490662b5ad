"""Buffers count as weights, and what a checkpoint stores beside its model is named."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file


def variant(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    path = folder / "model.safetensors"
    save_file(load_file(path) | tensors, path, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


@pytest.fixture(scope="module")
def run(run_planted, tiny_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    extra = {
        "model.layers.0.self_attn.q_proj.bias": torch.ones(32),
        "model.rotary_emb.inv_freq": torch.ones(8),
    }
    variant(tiny_checkpoint, folder / "extra", extra)
    (folder / "extra" / "adapter_model.safetensors").touch()
    variant(tiny_checkpoint, folder / "falsely_tied", {}, tie_word_embeddings=True)
    cells = [
        "model=biased_router backend=hf dtype=bf16",
        "model=biased_router backend=deepspeed layout=pp2 checks=[weights,layers]",
        "model=biased_router backend=lost_router_bias checks=[logits]",
        f"model=['{folder}/extra','{folder}/falsely_tied'] backend=hf checks=[logits]",
    ]
    return run_planted(cells, "--config-dir", "proofs/conf")


@pytest.mark.parametrize("backend", ["hf", "deepspeed"])
def test_a_router_that_chooses_by_its_bias_passes(run, backend):
    assert set(run.statuses(model="biased_router", backend=backend).values()) - {"unsupported"} == {"pass"}


def test_a_lost_bias_fails_at_the_router(run):
    row = run.row("logits", backend="lost_router_bias")
    assert (row["status"], row["where"]) == ("fail", "model.layers.1.mlp.gate")


def test_tensors_that_nothing_uses_are_named(run):
    assert "so none was tested: model.layers.0.self_attn.q_proj.bias." in run.stdout
    assert "has an adapter, adapter_model.safetensors" in run.stdout


def test_a_tied_config_with_another_stored_head_is_named(run):
    (row,) = [row for row in run.rows if "falsely_tied" in row["model"]]
    assert row["status"] == "error"
    assert "Set tie_word_embeddings to false" in row["reason"]
