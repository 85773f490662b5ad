"""Models that are no plain stack of attention and MLP, and models that cannot be tested, in one sweep."""

import json
import runpy
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from matrix.config.files.paths import ROOT

OWN_CODE = ROOT / "tests" / "support" / "conf" / "own_model.py"
TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
VISION = {"hidden_size": 16, "intermediate_size": 16}
MULTIMODAL = {
    "gemma3": {
        "text_config": {**TEXT, "head_dim": 16},
        "vision_config": {**VISION, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64},
        "mm_tokens_per_image": 4,
    },
    "qwen2_5_vl": {
        "text_config": {**TEXT, "rope_parameters": SECTIONS},
        "vision_config": {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
}
UNTESTABLE = {
    "hunyuan_v1_dense": "leaves head_dim empty",
    "t5": "not a decoder-only text model",
}


def save_own_model(folder):
    code = runpy.run_path(OWN_CODE)
    auto_map = {"AutoConfig": "own_model.Config", "AutoModelForCausalLM": "own_model.Model"}
    folder.mkdir()
    shutil.copy(OWN_CODE, folder)
    config = code["Config"](auto_map=auto_map)
    (folder / "config.json").write_text(json.dumps(config.to_dict()))
    weights = {
        name: 0.2 * torch.randn_like(each) for name, each in code["Model"](config).state_dict().items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.fixture(scope="module")
def run(run_planted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    for name, fields in MULTIMODAL.items():
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, **fields))
        model.save_pretrained(folder / name)
    save_own_model(folder / "own")
    for name in (*UNTESTABLE, "nemotron_h", "gemma2", "kolibri1_1"):
        AutoConfig.for_model(name).save_pretrained(folder / "configs" / name)
        (folder / "model").mkdir(exist_ok=True)
        (folder / "model" / f"{name}.yaml").write_text(f"source: ../configs/{name}\nminiature: true")
    cells = [
        f"model=['{folder}/gemma3','{folder}/qwen2_5_vl'] backend=megatron checks=[weights,layers,logits]",
        f"model='{folder}/own' backend=hf layout=dp2",
        "model=nemotron_h backend=deepspeed layout=dp2_zero2 checks=[weights,layers,logits,grads]",
        "model=gemma2 backend=hf dtype=bf16 checks=[step]",
        "model=kolibri1_1 backend=hf dtype=[fp32,bf16] checks=[weights,logits]",
        "model=qwen3_5 backend=hf input=[packed,padded] checks=[layers]",
        f"model=[{','.join(UNTESTABLE)}] backend=hf",
    ]
    return run_planted(cells, "--config-dir", folder, "trust_remote_code=true")


def rows_of(run, model):
    return [row for row in run.rows if row["model"].rpartition("/")[2] == model]


@pytest.mark.parametrize("model", [*MULTIMODAL, "own", "nemotron_h", "gemma2"])
def test_it_passes_against_itself(run, model):
    assert {row["status"] for row in rows_of(run, model)} == {"pass"}, run.stdout


@pytest.mark.parametrize("model", MULTIMODAL)
def test_the_report_says_that_only_the_text_tower_was_tested(run, model):
    assert f"is a multimodal model ({model}). Only its text tower" in (run.out / "parity.md").read_text()


@pytest.mark.parametrize("model", UNTESTABLE)
def test_a_model_that_cannot_be_tested_costs_only_its_own_cells(run, model):
    (row, *_) = rows = rows_of(run, model)
    assert {each["status"] for each in rows} == {"unjudged"}
    assert UNTESTABLE[model] in row["reason"]


def test_a_state_that_crosses_packed_documents_is_a_finding(run):
    assert run.row("layers", model="qwen3_5", input="padded")["status"] == "pass"
    row = run.row("layers", model="qwen3_5", input="packed")
    assert (row["status"], row["where"]) == ("fail", "model.layers.0.linear_attn")


def test_a_model_that_quantises_its_activations_is_judged_in_16_bits(run):
    row = run.row("logits", model="kolibri1_1", dtype="fp32")
    assert row["status"] == "unjudged"
    assert "quantises its activations" in row["reason"]
    assert run.row("weights", model="kolibri1_1", dtype="fp32")["status"] == "pass"
    assert run.row("logits", model="kolibri1_1", dtype="bf16")["status"] == "pass"
