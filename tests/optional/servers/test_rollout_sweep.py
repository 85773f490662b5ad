"""The servers' cells of `+sweep=rollout`, which are also the healthy twins of the planted faults."""

import re

import pytest

from tests.conftest import ROOT
from tests.support.chat_stacks import last_line_of
from tests.support.servers import NEEDS_SERVERS

pytestmark = NEEDS_SERVERS


@pytest.fixture(scope="module")
def run(run_matrix):
    others = "sweep.exclude=[{backend:[hf,hf_static,megatron,megatron_to_hf]}]"
    return run_matrix("+sweep=rollout", others, "new_tokens=24", "jobs=1")


def test_every_cell_passes(run):
    assert {row["status"] for row in run.rows} == {"pass"}, run.stdout
    assert all(1 <= float(row["mean_exp_abs_log_p"]) < 1.05 for row in run.rows)


def test_the_report_names_each_stand_in_and_the_form(run):
    for kernel in ("cpu_attention_with_kv_cache", "cpu_attn_reshape_and_cache", "cpu_fused_moe"):
        assert f"plain torch stood in for {kernel} in vllm" in run.stdout
    assert "sglang gives raw log-probabilities" in run.stdout


def test_each_prefix_cache_was_hit(run):
    for cell in {row["cell"] for row in run.rows if row["backend"].endswith(("vllm", "sglang"))}:
        assert int(run.result(cell=cell)["engine"]["cached_prompt_tokens"]) >= 256


def test_the_trainer_and_the_sampler_choose_other_experts_now_and_then(run):
    (check,) = run.result(backend="megatron_to_sglang", model="qwen3_moe")["checks"]
    assert 0 < check["mismatches"]["the trainer"]["other_experts"] < 0.1


def test_sglang_has_no_window_for_mistral_with_matrix_and_without(run_matrix, tmp_path):
    row = run_matrix("backend=sglang", "model=mistral", "dtype=fp32", "new_tokens=4").row("decode")
    assert (row["status"], row["where"]) == ("fail", "model.layers.0.self_attn"), row
    shown = last_line_of("sglang_window", ROOT / ".engines/servers/sglang/bin/python", tmp_path)
    assert re.search(r"found: [1-9]\S*  with no window: 0.000", shown)
