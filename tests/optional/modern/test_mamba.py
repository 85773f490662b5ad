"""Nemotron-H on Megatron's MambaModel, with mamba-ssm's kernels in Triton's interpreter."""

import pytest

pytestmark = pytest.mark.modern

_HYBRID = "model=nemotron_h input=few"
CELLS = [
    f"{_HYBRID} backend=megatron dtype=fp32 layout=tp2 checks=[weights,layers,logits,loss,grads,replicas]",
    f"{_HYBRID} backend=megatron dtype=fp32 layout=[pp3,tp2_sp] checks=[weights,layers]",
    f"{_HYBRID} backend=megatron dtype=fp32 layout=single checks=[decode]",
    f"{_HYBRID} backend=megatron dtype=bf16 layout=single checks=[layers]",
    f"{_HYBRID} backend=megatron dtype=fp32 layout=[tp4,pp2_vp2] checks=[layers]",
    f"{_HYBRID} backend=mixer_block dtype=fp32 layout=tp2 checks=[weights,layers]",
]


@pytest.fixture(scope="module")
def run(run_planted):
    return run_planted(CELLS, "new_tokens=4", "steps=1")


@pytest.mark.parametrize("layout", ["single", "tp2", "tp2_sp", "pp3"])
def test_it_passes_on_mambas_own_kernels(run, layout):
    cell = {"backend": "megatron", "dtype": "fp32", "layout": layout}
    assert set(run.statuses(**cell).values()) == {"pass"}, run.stdout
    assert "_chunk_scan_fwd_kernel" in run.result(**cell)["engine"]["interpreted_kernels"]


def test_the_report_names_the_path_that_did_not_run(run):
    assert "Mamba's fused path needs a GPU and causal-conv1d, and was not tested" in run.stdout


def test_stacked_weights_that_are_split_as_one_block_are_named(run):
    found = {row["check"]: (row["status"], row["where"]) for row in run.select(backend="mixer_block")}
    assert found == {
        "weights": ("fail", "model.layers.0.mixer.in_proj.weight"),
        "layers": ("fail", "model.layers.0.mixer"),
    }


def test_bf16_is_not_judged_on_a_cpu(run):
    assert run.statuses(dtype="bf16") == {"layers": "unjudged"}


@pytest.mark.parametrize(
    ("layout", "reason"), [("tp4", "2 groups of Mamba's heads"), ("pp2_vp2", "has no vp")]
)
def test_what_megatron_lacks_is_unsupported(run, layout, reason):
    row = run.row("layers", layout=layout)
    assert row["status"] == "unsupported"
    assert reason in row["reason"]
