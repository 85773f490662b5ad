"""A multimodal model with its vision tower: on engines, in scripts, and from a data set with pictures."""

import json
import random

import pytest
from PIL import Image

FORWARD = "checks=[layers,logits]"
QUESTION = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "It is noise."}]


@pytest.fixture(scope="module")
def run(run_planted):
    cells = [
        f"model=qwen3_vl backend=[positions_off_by_one,positions_as_they_are] {FORWARD}",
        f"model=qwen2_5_vl backend=[tower_without_windows,hf] {FORWARD}",
        "model=gemma3 backend=[projector_not_reduced,nothing_left_out_of_ddp] layout=dp2 checks=[grads]",
        "model=qwen3_vl backend=deepspeed layout=dp2_zero3 checks=[layers,grads]",
        "model=qwen3_vl backend=[qwen_pictures,qwen_pictures_as_text] checks=[layers,grads]",
        "model=qwen3_vl backend=qwen_pictures_dropped checks=[logits]",
        "model=qwen3_vl backend=qwen_without_pictures checks=[logits,grads]",
        f"model=gemma3 backend=megatron {FORWARD}",
        f"model=llama backend=hf {FORWARD}",
    ]
    return run_planted([f"{cell} input=images" for cell in cells], "dtype=fp32")


@pytest.mark.parametrize(
    ("backend", "check", "place"),
    [
        ("positions_off_by_one", "layers", "model.language_model.layers.0.self_attn"),
        ("qwen_pictures_as_text", "layers", "model.language_model.layers.0.self_attn"),
        ("tower_without_windows", "layers", "model.visual.blocks.0.attn"),
        ("projector_not_reduced", "grads", "model.multi_modal_projector."),
    ],
)
def test_a_fault_is_named_at_its_place(run, backend, check, place):
    row = run.row(check, backend=backend)
    assert row["status"] == "fail" and row["where"].startswith(place), row


@pytest.mark.parametrize(
    "backend", ["positions_as_they_are", "nothing_left_out_of_ddp", "deepspeed", "qwen_pictures"]
)
def test_its_twin_passes(run, backend):
    assert {row["status"] for row in run.rows if row["backend"] == backend} == {"pass"}, run.stdout


def test_a_script_that_loses_its_pixels_fails(run):
    row = run.row("logits", backend="qwen_pictures_dropped")
    assert row["status"] == "fail" and "gets no pixel_values" in row["reason"], row


@pytest.mark.parametrize("check", ["logits", "grads"])
def test_a_script_with_no_picture_does_not_pass_for_its_tower(run, check):
    row = run.row(check, backend="qwen_without_pictures")
    assert row["status"] == "unjudged" and "has no picture" in row["reason"], row


def test_a_tower_passes_where_it_runs_and_nowhere_else(run):
    assert run.row("layers", model="qwen2_5_vl", backend="hf")["status"] == "pass"
    assert run.row("layers", backend="megatron")["status"] == "unjudged"
    assert run.row("layers", model="llama")["status"] == "unsupported"


@pytest.fixture
def data(tmp_path):
    Image.frombytes("RGB", (40, 24), random.Random(0).randbytes(3 * 40 * 24)).save(tmp_path / "noise.png")
    rows = [{"messages": QUESTION, "images": ["noise.png"]}, {"messages": QUESTION[::-1]}]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "chats.jsonl"


def test_a_data_sets_pictures_reach_the_tower(run_planted, data):
    cells = ["model=qwen2_5_vl backend=[tower_without_windows,hf]", "model=llama backend=hf"]
    run = run_planted(cells, f"input={data}", "dtype=fp32", "checks=[layers]")
    assert run.row("layers", backend="tower_without_windows")["where"] == "model.visual.blocks.0.attn"
    assert {row["status"] for row in run.rows if row["backend"] == "hf"} == {"pass"}
    assert "the pictures were left out" in run.stdout


def test_a_damaged_picture_is_named(run_matrix, data):
    picture = data.with_name("noise.png")
    picture.write_bytes(picture.read_bytes()[:60])
    run = run_matrix("model=gemma3", "backend=hf", f"input={data}")
    assert run.code == 2 and f"line 1: its picture {picture} is damaged" in run.stderr
