"""Faults that are planted inside the real servers are caught and named."""

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.servers import NEEDS_SERVERS, planted

pytestmark = NEEDS_SERVERS
HEADS = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SAMPLERS = {
    "vllm_cache": planted("vllm", "keep_cache"),
    "sglang_cache": planted("sglang", "keep_cache"),
    "sglang_tensor": planted("sglang", "skip_tensor_at_third_update"),
    "vllm_processed": {"extends": "vllm", "options": {"logprobs_mode": "processed_logprobs"}, "sleeps": True},
    "sglang_tempered": {"extends": "sglang", "env": {"SGLANG_RETURN_ORIGINAL_LOGPROB": "0"}, "sleeps": True},
}
BACKENDS = {
    **SAMPLERS,
    **{f"to_{name}": {"extends": "hf", "sampler": name} for name in SAMPLERS},
    "tempered_to_processed": {"extends": "to_vllm_processed", "log_probs": "tempered"},
    "processed_to_processed": {"extends": "to_vllm_processed", "log_probs": "processed"},
    "tempered_to_tempered": {"extends": "to_sglang_tempered", "log_probs": "tempered"},
    "vllm_adapter": planted("vllm", "ignore_adapter"),
    "vllm_rope": planted("vllm", "change_rope_base_of_third_layer"),
}


@pytest.fixture(scope="module")
def run(run_matrix, backend_folder):
    folder, usual = backend_folder(BACKENDS), ("new_tokens=8", "jobs=1")
    return lambda *words, dtype="fp32": run_matrix("--config-dir", folder, f"dtype={dtype}", *usual, *words)


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_a_cache_that_is_not_flushed(run, server):
    row = run("model=qwen3", f"backend=to_{server}_cache", "checks=[sync]", "updates=1").row("sync")
    assert row["status"] == "fail" and "the prefix cache was not flushed" in row["reason"], row


def test_a_tensor_that_is_stale_at_the_third_update(run):
    row = run("model=qwen3", "backend=to_sglang_tensor", "checks=[sync]", "updates=4").row("sync")
    assert (row["status"], row["where"]) == ("fail", "model.layers.2.mlp.down_proj.weight"), row
    assert row["reason"].startswith("at update 3 of 4")


def test_top_p_on_one_side_only(run):
    backends = "backend=tempered_to_processed,processed_to_processed,tempered_to_tempered"
    done = run("model=qwen3", backends, "checks=[sync]", "top_p=0.95", "updates=1", dtype="bf16")
    row = done.row("sync", backend="tempered_to_processed")
    assert row["status"] == "fail", done.stdout
    assert "the sampler takes them after the temperature of 0.7 and top_p=0.95" in row["reason"]
    assert float(row["mean_exp_abs_log_p"]) > 1.04
    for twin in ("processed_to_processed", "tempered_to_tempered"):
        assert done.statuses(backend=twin) == {"sync": "pass"}, done.stdout


def test_an_adapter_that_is_ignored(run, tmp_path):
    config = AutoConfig.for_model("qwen3", vocab_size=256, hidden_size=64, intermediate_size=64, **HEADS)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    lora = LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), lora)
    model.save_pretrained(tmp_path / "adapter")
    done = run(f"model={tmp_path / 'adapter'}", "backend=vllm,vllm_adapter")
    assert done.statuses(backend="vllm") == {"decode": "pass"}, done.stdout
    row = done.row("decode", backend="vllm_adapter")
    assert row["status"] == "fail" and "it serves the base model, and ignores the adapter" in row["reason"]


def test_a_wrong_rope_base_is_named_with_its_layer(run):
    row = run("model=qwen3", "backend=vllm_rope").row("decode")
    assert (row["status"], row["where"]) == ("fail", "model.layers.2.self_attn"), row
