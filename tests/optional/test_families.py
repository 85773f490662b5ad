"""Correct cells pass every check, in a sample of the full sweep."""

import pytest

pytestmark = pytest.mark.slow

# Of the full sweep, each family and each kind of split that the first sweep lacks: the checks that xfail.
SAMPLE = {
    "model=gpt2 backend=megatron layout=tp2_pp2_sp": "",
    "model=llama backend=megatron layout=pp3 input=padded": "",
    "model=qwen3_moe backend=megatron layout=dp2_ep2 dtype=bf16": "",
    "model=qwen2 backend=megatron layout=dp2_zero1": "reload",
    "model=qwen2 backend=megatron layout=pp2_vp2": "",
    "model=mixtral backend=hf layout=dp2_ep2 dtype=bf16": "",
    "model=mistral backend=hf layout=dp2_zero3 input=packed": "",
    "model=mixtral backend=deepspeed layout=cp2_zero3 input=packed": "",
    "model=llama_linear backend=deepspeed layout=pp2 dtype=bf16 input=chat": "",
    "model=qwen3 backend=megatron_deepspeed layout=tp2_pp2 dtype=bf16": "",
    "model=deepseek_v3 backend=megatron layout=tp2_sp": "grads step",
    "model=qwen3_next backend=megatron layout=pp2 dtype=bf16": "",
    "model=gpt_oss backend=megatron layout=dp2_ep2": "",
    "model=gemma3_text backend=megatron layout=tp2": "",
    "model=glm4_moe backend=deepspeed layout=dp2_zero2": "",
}


@pytest.fixture(scope="module")
def sample(run_planted):
    return run_planted(SAMPLE)


@pytest.mark.parametrize("cell", SAMPLE)
def test_a_family_under_a_layout(sample, cell):
    statuses = sample.statuses(**dict(word.split("=") for word in cell.split()))
    assert statuses.pop("replicas") in ("pass", "unsupported")
    expected = {check: "xfail" if check in SAMPLE[cell] else "pass" for check in statuses}
    assert statuses == expected, sample.stdout
