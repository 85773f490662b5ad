"""Quantized checkpoints, and the cells in fp8 that need no torchao. `make test-modern` has the others."""

import importlib.util
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from runners.models.miniature.quantizing import to_block_fp8

LOST = "model.layers.1.mlp.up_proj.weight"


def test_the_engines_loader_is_held_to_our_rule(run_planted):
    cells = ["model=[qwen3_fp8,gpt_oss_mxfp4] backend=hf", "model=qwen3_fp8 backend=transposed_scales"]
    run = run_planted(cells, "checks=[weights,logits]", "input=aligned")
    for model in ("qwen3_fp8", "gpt_oss_mxfp4"):
        assert run.statuses(model=model, backend="hf") == {"weights": "pass", "logits": "pass"}
    assert run.statuses(backend="transposed_scales") == {"weights": "fail", "logits": "fail"}
    assert (
        run.row("weights", backend="transposed_scales")["where"] == "model.layers.1.self_attn.o_proj.weight"
    )


@pytest.fixture
def checkpoint(tmp_path):
    """Its MLPs end in half a block."""
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 64}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)).save_pretrained(tmp_path)
    tensors, generator = load_file(tmp_path / "model.safetensors"), torch.Generator()
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors[key], tensors[f"{key}_scale_inv"] = to_block_fp8(tensors[key], (16, 16), generator)
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_checkpoint_cut_to_a_depth_shows_transformers_ragged_blocks(run_matrix, checkpoint):
    run = run_matrix(f"model={checkpoint}", "backend=hf", "depth=1", "checks=[weights]")
    row = run.row("weights")
    assert (row["status"], row["where"]) == ("xfail", "model.layers.0.mlp.gate_proj.weight")


def test_a_checkpoint_without_its_scales_is_refused_by_its_file(run_matrix, checkpoint):
    file = checkpoint / "model.safetensors"
    save_file({key: one.clone() for key, one in load_file(file).items() if key != f"{LOST}_scale_inv"}, file)
    run = run_matrix(f"model={checkpoint}", "backend=hf")
    assert run.code == 2
    assert f"{file} has {LOST} without its scales" in run.stderr


def test_a_script_that_stays_in_bf16_does_not_pass_as_fp8(run_matrix):
    row = run_matrix("backend=script_torch", "dtype=fp8", "checks=[logits]").row("logits")
    assert (row["status"], row["reason"]) == ("fail", "rank 0 computes in bfloat16, though the cell says fp8")


@pytest.mark.skipif(bool(importlib.util.find_spec("torchao")), reason="torchao is installed")
def test_what_the_machine_lacks_for_fp8_is_a_skip(run_matrix):
    run = run_matrix("sweep.backends=[hf,script_fp8,megatron_te]", "dtype=fp8", "checks=[logits]")
    assert {row["backend"]: (row["status"], row["reason"]) for row in run.rows} == {
        "hf": ("skip", "torchao is not installed"),
        "script_fp8": ("skip", "torchao is not installed"),
        "megatron_te": ("skip", "megatron_te needs a GPU"),
    }


@pytest.mark.parametrize(
    ("cell", "kind", "reason"),
    [
        ("dtype=fp8 backend=megatron", "unsupported", "has no fp8 recipe"),
        ("dtype=fp8 backend=deepspeed", "unsupported", "has no fp8 recipe"),
        ("dtype=fp8 backend=megatron_te layout=tp4", "unsupported", "a rank has 24"),
        ("dtype=fp8 backend=hf layout=tp2", "unjudged", "only with dp"),
        ("dtype=fp8 backend=hf checks=[decode]", "unjudged", "no generation in fp8"),
        ("dtype=fp8 backend=vllm", "unjudged", "a server's fp8"),
        ("model=qwen3_fp8 dtype=bf16 backend=vllm", "unjudged", "may keep the weights quantized"),
    ],
)
def test_a_cell_that_cannot_run_says_whose_limit_that_is(plan_cell, cell, kind, reason):
    planned = plan_cell(*cell.split())
    assert not planned.runnable
    assert all(reason in why for why in getattr(planned, kind).values())
    assert getattr(planned, kind)
