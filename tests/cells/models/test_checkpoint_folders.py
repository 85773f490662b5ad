"""Checkpoints as trainers leave them."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from runners.errors import UsageError

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def sharded(tiny_checkpoint, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint)
    model.save_pretrained(folder := tmp_path / "sharded", max_shard_size="10KB")
    return folder, json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]


@pytest.mark.parametrize("inner", ["checkpoint-500", "snapshots/abc", "hub/models--a--b/snapshots/abc"])
def test_the_one_checkpoint_in_a_folder_is_taken(plan_cell, tiny_checkpoint, tmp_path, write, inner):
    shutil.copytree(tiny_checkpoint, tmp_path / inner)
    write("snapshots/only_a_config/config.json", "{}")
    model = plan_cell(f"model={tmp_path}").model
    assert model.folder == tmp_path / inner
    assert inner in model.remarks[0]


def test_several_are_listed_in_order(plan_cell, tiny_checkpoint, tmp_path):
    for step in (1000, 500):
        shutil.copytree(tiny_checkpoint, tmp_path / f"checkpoint-{step}")
    with pytest.raises(UsageError, match=r"2 checkpoints. Choose one:\n.*-500\n  model=.*-1000"):
        plan_cell(f"model={tmp_path}")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.write_text(POINTER), "is a git-lfs pointer"),
        (lambda shard: shard.with_name("tokenizer.json").write_text(POINTER), "tokenizer.json is a git-lfs"),
        (lambda shard: shard.unlink(), "lacks the shard model-0"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-8]), "is cut off or damaged"),
        (lambda shard: shard.with_name("model.safetensors.index.json").unlink(), "has the shard .* but no"),
    ],
)
def test_a_damaged_download_is_named(plan_cell, sharded, damage, message):
    folder, shards = sharded
    damage(folder / shards["model.norm.weight"])
    with pytest.raises(UsageError, match=message):
        plan_cell(f"model={folder}")


def test_wrapped_names_a_saved_kernel_and_a_depth_that_needs_few_shards(
    run_matrix, tiny_checkpoint, sharded, tmp_path
):
    wrapped = shutil.copytree(tiny_checkpoint, tmp_path / "wrapped")
    weights = load_file(tiny_checkpoint / "model.safetensors")
    save_file(
        {f"module._orig_mod.{name}": each for name, each in weights.items()}, wrapped / "model.safetensors"
    )
    config = json.loads((wrapped / "config.json").read_text())
    kernels = dict.fromkeys(["_attn_implementation", "attn_implementation"], "flash_attention_2")
    (wrapped / "config.json").write_text(json.dumps(config | kernels))
    cells = "backend=hf,megatron", "checks=[weights,logits,loss]"
    run = run_matrix(f"model={wrapped},{tiny_checkpoint}", *cells)
    assert {row["status"] for row in run.rows} == {"pass"}, run.stdout
    errors = [[row["error"] for row in run.select(model=str(each))] for each in (wrapped, tiny_checkpoint)]
    assert errors[0] == errors[1]
    assert "were read without" in run.stdout
    assert "names a kernel, which was left out" in run.stdout

    folder, shards = sharded
    unneeded = set(shards.values()) - {shard for name, shard in shards.items() if ".1." not in name}
    assert unneeded
    for shard in unneeded:
        (folder / shard).unlink()
    run = run_matrix(f"model={folder}", "depth=1", *cells)
    assert {row["status"] for row in run.rows} == {"pass"}, run.stdout
