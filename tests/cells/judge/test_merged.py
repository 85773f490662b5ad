"""A merged model must compute what the model with its adapter does, whatever peft's merge makes of it."""

import pytest

BOTH_ENDS = {"r": 4, "target_modules": ["q_proj", "embed_tokens", "lm_head"]}
EXPERTS = {"r": 4, "target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
BACKENDS = {
    "both_ends": {"extends": "hf", "lora": BOTH_ENDS},
    "embedding": {"extends": "hf", "lora": {"r": 4, "target_modules": ["embed_tokens"]}},
    "untied": {"extends": "both_ends", "export": "planted_adapters.export_untied"},
    "own_head": {
        "extends": "hf",
        "lora": {"r": 4, "target_modules": ["c_attn"], "lora_bias": True, "modules_to_save": ["lm_head"]},
    },
    "experts": {"extends": "hf", "lora": EXPERTS},
    "unmerged_experts": {"extends": "experts", "export": "planted_adapters.export_base_model"},
    "merges": {"script": "merges.py {model}"},
    "never_merges": {"script": "never_merges.py {model}"},
}
TIED = """config: {model_type: qwen2, num_hidden_layers: 2, hidden_size: 32, num_attention_heads: 4,
  num_key_value_heads: 2, intermediate_size: 48, vocab_size: 257, tie_word_embeddings: true}
"""
SCRIPT = f"""
import sys, torch, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model = peft.get_peft_model(model, peft.LoraConfig(**{BOTH_ENDS}))
optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], 0.1)
for ids in torch.randint(256, (3, 4, 32)):
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
TIE = "the merged model ties lm_head.weight to model.embed_tokens.weight"
WRONG = {
    "backend=both_ends model=tied dtype=fp32": TIE,
    "backend=embedding model=tied dtype=bf16": TIE,
    "backend=unmerged_experts model=mixtral dtype=bf16": "does not give the unmerged one's logits",
}
RIGHT = [
    "backend=untied model=tied dtype=fp32",
    "backend=untied model=tied dtype=bf16",
    "backend=own_head model=gpt2 dtype=fp32",
    "backend=experts model=mixtral dtype=bf16",
    "backend=never_merges model=tied dtype=fp32",
]


@pytest.fixture(scope="module")
def run(run_planted, backend_folder):
    folder = backend_folder(BACKENDS)
    (folder / "model").mkdir()
    (folder / "model" / "tied.yaml").write_text(TIED)
    (folder / "never_merges.py").write_text(SCRIPT)
    (folder / "merges.py").write_text(SCRIPT + "model.merge_and_unload().save_pretrained('merged')")
    return run_planted(
        [*WRONG, *RIGHT, "backend=merges model=tied"], "--config-dir", folder, "checks=[step]", "timeout=900"
    )


def step_of(run, cell):
    return run.row("step", **dict(word.split("=") for word in cell.split()))


@pytest.mark.parametrize("cell", WRONG)
def test_a_merge_that_changes_the_model_fails(run, cell):
    row = step_of(run, cell)
    assert row["status"] == "fail"
    assert WRONG[cell] in row["reason"]


@pytest.mark.parametrize("cell", RIGHT)
def test_a_merge_that_preserves_the_model_passes(run, cell):
    assert step_of(run, cell)["status"] == "pass", run.stdout


def test_a_script_that_merges_across_a_tie_is_unjudged_since_it_may_untie_first(run):
    row = run.row("step", backend="merges")
    assert row["status"] == "unjudged"
    assert TIE in row["reason"]


def test_a_script_that_never_merges_is_told_of_the_tie(run):
    notes = run.result(backend="never_merges")["notes"]
    assert any("untie lm_head.weight from model.embed_tokens.weight" in note for note in notes)
