import pytest

pytestmark = pytest.mark.engines
FAULTS = {
    "wrong_rope": "{rope_freq_base: 10000}",
    "cache_of_8_bits": "{cache_type_k: q8_0, cache_type_v: q8_0, flash_attn: 'on'}",
    "cache_of_16_bits": "{cache_type_k: f16, cache_type_v: f16}",
}


@pytest.fixture(scope="module")
def smollm2(run_matrix, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("conf") / "backend").mkdir()
    for name, options in FAULTS.items():
        (folder / f"{name}.yaml").write_text(f"extends: llama_cpp\noptions: {options}")
    backends = f"backend=llama_cpp,{','.join(FAULTS)}"
    return run_matrix(
        "--config-dir",
        folder.parent,
        backends,
        "model=smollm2",
        "dtype=fp32",
        "new_tokens=16",
        "depth=4",
        own_process=True,
    )


def test_real_weights_pass_through_the_prefix_cache(smollm2):
    assert smollm2.statuses(backend="llama_cpp") == {"decode": "pass"}, smollm2.stdout
    assert int(smollm2.result(backend="llama_cpp")["engine"]["cached_prompt_tokens"]) >= 40


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_flag_fails(smollm2, fault):
    assert smollm2.statuses(backend=fault) == {"decode": "fail"}, smollm2.stdout


def test_a_wrong_rope_base_is_found_in_the_first_attention_of_real_weights(smollm2):
    assert smollm2.row("decode", backend="wrong_rope")["where"] == "model.layers.0.self_attn"


def test_a_miniature_passes_in_each_dtype(run_matrix):
    run = run_matrix("backend=llama_cpp", "model=qwen2", "dtype=fp32,bf16,fp16", "new_tokens=32")
    assert [row["status"] for row in run.rows] == ["pass"] * 3, run.stdout


def test_three_miniatures_say_beforehand_why_they_cannot_run(run_matrix):
    run = run_matrix("backend=llama_cpp", "model=gemma3_text,phi3,qwen3_5", "dtype=fp32")
    assert [row["status"] for row in run.rows] == ["unsupported"] * 3
    assert "every sixth layer" in run.row("decode", model="gemma3_text")["reason"]


def test_gpt2_fails_in_fp32_at_its_gelu_from_a_table_of_16_bits(run_matrix):
    run = run_matrix("backend=llama_cpp", "model=gpt2", "dtype=fp32,fp16", "new_tokens=8")
    assert run.statuses(dtype="fp16") == {"decode": "pass"}, run.stdout
    row = run.row("decode", dtype="fp32")
    assert (row["status"], row["where"]) == ("fail", "transformer.h.0.mlp")
