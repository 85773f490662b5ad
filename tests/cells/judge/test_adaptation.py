"""`lora`, `frozen`, `autocast`, and an adapter's folder as the model."""

import pytest
import torch

LORA = {"r": 4, "target_modules": ["q_proj", "down_proj"]}
FROZEN = ["model.embed_tokens.*", "*.input_layernorm"]
BACKENDS = {
    "hf_lora": {"extends": "hf", "lora": LORA},
    "ds_lora": {"extends": "deepspeed", "lora": LORA},
    "dora": {
        "extends": "hf",
        "autocast": True,
        "lora": LORA | {"use_dora": True, "modules_to_save": ["lm_head"]},
    },
    "hf_frozen": {"extends": "hf", "frozen": FROZEN, "autocast": True},
    "ds_frozen": {"extends": "deepspeed", "frozen": FROZEN, "autocast": True},
    "mg_frozen": {"extends": "megatron", "frozen": FROZEN},
    "thawed": {"extends": "hf_lora", "patches": {"after_build": "planted_adapters.thaw_embedding"}},
    "decayed": {"extends": "hf_lora", "patches": {"after_build": "planted_adapters.decay_frozen_norm"}},
    "unscaled": {"extends": "hf_lora", "export": "planted_adapters.export_without_scale"},
    "saves_bf16": {"extends": "hf_lora", "patches": {"before_build": "planted_adapters.save_in_bf16"}},
    "other_alpha": {"extends": "hf_lora", "patches": {"after_build": "planted_adapters.save_default_alpha"}},
    "forgets": {"extends": "ds_lora", "patches": {"before_build": "planted_adapters.load_no_optimizer"}},
    "script": {"script": "loads_adapter.py {model}"},
}
LOADS_ADAPTER = """
import sys, torch
from peft import AutoPeftModelForCausalLM
model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], is_trainable=True)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for ids in torch.randint(256, (3, 4, 32)):
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.merge_and_unload()
"""


@pytest.fixture(scope="module")
def conf(backend_folder):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = backend_folder(BACKENDS)
    (folder / "model").mkdir()
    (folder / "loads_adapter.py").write_text(LOADS_ADAPTER)
    (folder / "model" / "tuned.yaml").write_text(f"source: {folder / 'adapter'}")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 256}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, initializer_range=0.1, **sizes)).save_pretrained(
        folder / "base"
    )
    config = LoraConfig(**LORA, init_lora_weights=False, lora_dropout=0.1, modules_to_save=["lm_head"])
    get_peft_model(LlamaForCausalLM.from_pretrained(folder / "base"), config).save_pretrained(
        folder / "adapter"
    )
    return folder


USUAL = [
    "backend=hf_lora layout=dp2 dtype=bf16",
    "backend=hf_frozen layout=single dtype=bf16",
    "backend=hf model=tuned dtype=bf16",
    "backend=ds_lora layout=single dtype=fp32",
]
RARER = [
    "backend=hf_lora layout=dp2_zero3",
    "backend=ds_lora layout=dp2_zero3 dtype=bf16",
    "backend=dora dtype=bf16",
    "backend=ds_frozen layout=dp2_zero2 dtype=bf16",
    "backend=mg_frozen layout=tp2_pp2",
    "backend=deepspeed model=tuned",
    "backend=script model=tuned",
]
WRONG = {
    "thawed": ("grads", "model.embed_tokens.weight", "it is frozen, and yet it has a gradient"),
    "decayed": ("step", "model.norm.weight", "training changed it, though it is frozen"),
    "unscaled": ("step", "_proj.weight", "its merged weight"),
    "saves_bf16": ("reload", ".weight", "the weight differs from the saved one"),
    "other_alpha": ("reload", "", "times the floor"),
    "forgets": ("reload", ".weight", "its update of step"),
}


@pytest.fixture(scope="module")
def usual(run_planted, conf):
    return run_planted([*USUAL, *(f"backend={name}" for name in WRONG)], "--config-dir", conf)


@pytest.fixture(scope="module")
def rarer(run_planted, conf):
    return run_planted(RARER, "--config-dir", conf)


@pytest.mark.parametrize(
    ("fixture", "cell"),
    [
        *(("usual", cell) for cell in USUAL),
        *(pytest.param("rarer", c, marks=pytest.mark.trainers) for c in RARER),
    ],
)
def test_a_correct_cell_passes(request, fixture, cell):
    run = request.getfixturevalue(fixture)
    statuses = run.statuses(**dict(word.split("=") for word in cell.split()))
    assert statuses.pop("replicas") in ("pass", "unsupported")
    assert statuses.pop("reload") == ("unsupported" if "script" in cell else "pass")
    assert set(statuses.values()) == {"pass"}, run.stdout
    assert "merged export" not in run.stdout


@pytest.mark.parametrize("name", WRONG)
def test_a_fault_is_named(usual, name):
    check, where, reason = WRONG[name]
    row = usual.row(check, backend=name)
    assert row["status"] == "fail"
    assert row["where"].endswith(where)
    assert reason in row["reason"]


@pytest.mark.trainers
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frozen: [model.embed_token.*]", "Unknown parameter in `frozen`"),
        ("frozen: ['*']", "leaves no parameter to train"),
        ("lora: {rank: 4}", "Unknown key of lora 'rank'"),
        ("lora: {target_modules: [qproj]}", "peft refuses the adapter"),
        ("lora: {init_lora_weights: pissa}", "changes the base model"),
        ("lora: {trainable_token_indices: [1]}", "an adapter with trainable_token_indices"),
        (
            "lora: {target_modules: [lm_head], ensure_weight_tying: true}",
            "shares between the embedding and the head",
        ),
    ],
)
def test_a_mistake_in_the_file_is_named(run_matrix, write, tmp_path, text, message):
    write("backend/ours.yaml", f"extends: hf\n{text}")
    run = run_matrix("--config-dir", tmp_path, "backend=ours", "model=gpt2", "dry_run=true")
    assert run.code == 2
    assert message in run.stderr
