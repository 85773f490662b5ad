"""`decode` and `sync`, on real engines with planted faults."""

import math

import pytest
import torch

from runners.judge.generation.mismatches import measure_mismatch


def patched(name):
    return {"extends": "hf", "patches": {"after_build": f"planted_samplers.{name}"}}


BACKENDS = {
    "late_cache": patched("mix_up_cache_after_96"),
    "padded_positions": patched("count_padding_as_positions"),
    "tempered": patched("report_after_temperature"),
    "prefix_cache": patched("keep_prefix_cache"),
    "stale_layer": {"extends": "hf", "_target_": "planted_samplers.LeavesOneLayerStale"},
    "only_generates": {"_target_": "planted_samplers.OnlyGenerates"},
    "log_probs": {"_target_": "planted_samplers.GivesLogProbs"},
    "wrong_log_probs": {"_target_": "planted_samplers.GivesWrongLogProbs"},
    "to_prefix_cache": {"extends": "hf", "sampler": "prefix_cache"},
    "to_stale_layer": {"extends": "hf", "sampler": "stale_layer"},
    "wide": patched("compute_in_fp32"),
    "to_wide": {"extends": "hf", "sampler": "wide"},
    "to_deaf": {"extends": "hf", "sampler": "only_generates"},
    "hides_stale_layer": {"_target_": "planted_samplers.HidesLateStaleLayer"},
    "to_late_stale": {"extends": "hf", "sampler": "hides_stale_layer", "sampler_layout": "single"},
    "never_hit": {"_target_": "planted_samplers.NeverHitsItsCache"},
    "to_never_hit": {"extends": "hf", "sampler": "never_hit"},
    "sends_adapter": {"extends": "lora_to_vllm", "sampler": "hf"},
    "sends_merged": {"extends": "merged_to_vllm", "sampler": "hf", "sampler_layout": "tp2"},
    "tempered_trainer": {"extends": "hf", "sampler": "hf", "log_probs": "tempered"},
    "ungathered": {"extends": "hf", "sampler": "hf", "export": "planted_samplers.export_own_shards"},
}
RIGHT = [
    "backend=hf_static model=qwen3_5 dtype=bf16 checks=decode",
    "backend=megatron model=mixtral layout=pp2 dtype=bf16 checks=decode",
    "backend=megatron_to_hf layout=tp2 checks=sync",
    "backend=sends_adapter checks=sync",
    "backend=sends_merged dtype=bf16 checks=sync",
    "backend=only_generates",
    "backend=log_probs checks=logits",
]
# Where it fails, and words of the reason.
WRONG = {
    "backend=late_cache dtype=bf16 checks=decode": ("generated token 97", "the prompt's own pass was right"),
    "backend=padded_positions model=gpt2 checks=decode": ("generated token 1", "left padding is counted"),
    "backend=tempered checks=decode": ("generated token 1", "taken after the temperature"),
    "backend=to_stale_layer checks=sync": ("model.layers.2.mlp.down_proj.weight", "stale"),
    "backend=to_prefix_cache checks=sync": ("generated token 1", "such as a prefix cache"),
    "backend=to_deaf checks=sync": ("generated token 1", "still serves the old weights"),
    "backend=to_late_stale checks=sync": ("model.layers.1.self_attn.v_proj.weight", "at update 2 of 2"),
    "backend=tempered_trainer checks=sync": ("the log-probabilities", "biases every importance ratio"),
    "backend=to_wide dtype=bf16 checks=sync": ("", "the sampler computes in float32"),
    "backend=ungathered layout=tp2 checks=sync": ("model.embed_tokens.weight", "not gathered"),
    "backend=wrong_log_probs checks=logits": ("lm_head", "times the floor"),
}


@pytest.fixture(scope="module")
def runs(run_planted, backend_folder):
    folder = backend_folder(BACKENDS)
    cells = [*RIGHT, *WRONG, "backend=to_never_hit checks=sync"]
    late = [cell for cell in cells if "late_cache" in cell]
    rest = [cell for cell in cells if cell not in late]
    return (
        run_planted(late, "--config-dir", folder, "new_tokens=100"),
        run_planted(rest, "--config-dir", folder, "new_tokens=12", "steps=1", "updates=2"),
    )


@pytest.fixture
def run(runs):
    return runs[1]


def only_row(run, cell):
    (row,) = run.select(backend=cell.split()[0].removeprefix("backend="))
    return row


@pytest.mark.parametrize("cell", RIGHT)
def test_a_correct_sampler_passes(run, cell):
    assert only_row(run, cell)["status"] == "pass", run.stdout


@pytest.mark.parametrize("cell", WRONG)
def test_a_fault_fails_at_its_position_or_tensor(runs, cell):
    row = only_row(runs["late_cache" not in cell], cell)
    assert (row["status"], row["where"]) == ("fail", WRONG[cell][0]), row["reason"]
    assert WRONG[cell][1] in row["reason"]


def test_a_cache_that_was_never_hit_is_no_pass(run):
    row = only_row(run, "backend=to_never_hit")
    assert row["status"] == "unjudged" and "no hit in its prefix cache" in row["reason"]


def test_top_k_and_top_p_must_be_obeyed(run_planted, backend_folder):
    folder = backend_folder({"uncut": patched("ignore_top_p")})
    cells = [f"backend={name} dtype=bf16 checks=decode" for name in ("hf", "megatron_to_hf", "uncut")]
    run = run_planted(cells, "--config-dir", folder, "new_tokens=12", "top_p=0.6", "top_k=100")
    assert [only_row(run, cell)["status"] for cell in cells] == ["pass", "pass", "fail"], run.stdout
    assert "top_k or top_p rule out" in only_row(run, cells[2])["reason"]
    assert "the trainer's own generation" in only_row(run, cells[1])["reason"]


def test_a_backend_that_only_generates_gets_decode(run):
    assert only_row(run, "backend=only_generates")["check"] == "decode"


def test_the_reports_have_the_figures_against_the_truth_and_the_trainer(run):
    (check,) = run.result(backend="megatron_to_hf")["checks"]
    assert list(check["mismatches"]) == ["the truth", "the trainer"]
    assert all(0 < each["mean_abs"] < each["max_abs"] < 1e-4 for each in check["mismatches"].values())
    assert len(check["series"]["error by position"]["values"]) == 12
    assert float(run.row("sync", backend="megatron_to_hf")["mean_exp_abs_log_p"]) == pytest.approx(
        1, abs=1e-4
    )
    assert "mean exp abs" in (run.out / "parity.md").read_text()


def test_the_figures_are_those_of_their_definitions():
    sampled, scored = torch.tensor([0.5, 0.25]).double().log(), torch.tensor([0.25, 0.25]).double().log()
    figures = measure_mismatch(sampled, scored)
    assert (figures.mean_abs, figures.max_abs) == pytest.approx((math.log(2) / 2, math.log(2)))
    assert (figures.mean_exp_abs, figures.kl) == pytest.approx((1.5, (math.log(2) - 0.5) / 2))
