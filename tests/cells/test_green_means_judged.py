"""Runs that once exited with 0, though something in them was wrong or had no verdict."""

import pytest
import yaml
from junitparser import JUnitXml

from runners.execute.fitting import sizing
from tests.support.engine_versions import HAS_OLD_MEGATRON

SKIP_STEP = "runners.backends.deepspeed.workarounds.skip_step_while_built"
SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 257}
FILES = {
    "model/swiglu.yaml": {"config": {"model_type": "llama", "hidden_act": "swiglu", **SIZES}},
    "backend/inherits.yaml": {"extends": "deepspeed"},
    "backend/accepts.yaml": {"extends": "inherits", "accept_faults": "step_while_built"},
    "backend/patched.yaml": {"extends": "accepts", "patches": {"after_build": [SKIP_STEP]}},
    "backend/interleaved.yaml": {"extends": "megatron", "options_file": "interleaved.txt"},
    "backend/batched.yaml": {"extends": "megatron", "options_file": "batched.txt"},
    "backend/short_of_room.yaml": {"extends": "hf"},
    "backend/without_room.yaml": {"extends": "hf"},
    "backend/absent_sampler.yaml": {"extends": "hf", "sampler": "absent"},
    "backend/absent.yaml": {"extends": "vllm", "serve": "no-such-server {model} --port {port}"},
    "sweep/ours.yaml": {
        "include": [
            {"backend": ["inherits", "accepts", "patched"], "dtype": "bf16", "checks": ["step"]},
            {"backend": ["interleaved", "batched"], "layout": "pp2_vp2", "checks": ["grads"]},
            {"backend": ["short_of_room", "without_room"], "checks": ["logits", "step"]},
            {"backend": "absent_sampler", "checks": ["weights", "sync"]},
            {"backend": "hf", "model": "swiglu"},
        ]
    },
}
FLAGS = "--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conf")
    for name, fields in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(yaml.safe_dump(fields))
    (folder / "interleaved.txt").write_text(FLAGS)
    (folder / "batched.txt").write_text(f"{FLAGS} --no-overlap-p2p-communication")
    return folder


@pytest.fixture(scope="module")
def run(run_matrix, folder):
    def disk_bytes(cell):
        name = cell.backend.name
        return 1 << 60 if name == "without_room" or (name == "short_of_room" and cell.needs_update) else 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "disk_bytes", disk_bytes)
        return run_matrix("--config-dir", folder, "+sweep=ours", "timeout=900")


def test_a_known_fault_fails_a_file_of_the_users_and_says_what_to_do(run):
    row = run.row("step", backend="inherits")
    assert row["status"] == "fail"
    for said in ("takes a step of its own while it is built", SKIP_STEP, "accept_faults: [step_while_built]"):
        assert said in row["reason"]


def test_both_ways_that_it_names_work(run):
    assert run.statuses(backend="accepts") == {"step": "xfail"}
    assert run.statuses(backend="patched") == {"step": "pass"}


def test_interleaving_sends_as_megatron_lm_does(run):
    assert run.statuses(backend="interleaved") == {"grads": "pass"}
    row = run.row("grads", backend="batched")
    assert row["status"] == ("fail" if HAS_OLD_MEGATRON else "pass")
    assert ("swaps activations and gradients" in row["reason"]) == HAS_OLD_MEGATRON


def test_checks_that_are_cut_leave_no_green_cell(run):
    assert run.statuses(backend="short_of_room") == {"logits": "pass", "step": "unjudged"}
    reason = run.row("step", backend="short_of_room")["reason"]
    assert "GiB of disk" in reason
    assert reason.endswith("; checks=[logits] leaves it out")
    assert run.statuses(backend="without_room") == {"logits": "unjudged", "step": "unjudged"}
    assert run.statuses(backend="absent_sampler") == {"weights": "pass", "sync": "unjudged"}


def test_a_model_that_does_not_build_is_unjudged_in_every_report(run):
    assert set(run.statuses(model="swiglu").values()) == {"unjudged"}
    reason = run.row("logits", model="swiglu")["reason"]
    assert "transformers cannot build it" in reason
    assert "exclude: [{model: swiglu, dtype: fp32, layout: single, backend: hf}]" in reason
    assert "**UNJUDGED**" in (run.out / "parity.md").read_text()
    assert '"text":"UNJUDGED"' in (run.out / "parity.html").read_text()
    (suite,) = [suite for suite in JUnitXml.fromfile(str(run.out / "junit.xml")) if "swiglu" in suite.name]
    assert (suite.errors, suite.skipped) == (8, 0)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("model=swiglu backend=hf layout=pp2", "unsupported: hf has no pp"),
        ("model=swiglu backend=hf", "The run would fail, with unjudged checks in 1 cell."),
        ("layout=pp8", "unsupported: 4 layers cannot fill 8 stages"),
        ("layout=pp4 depth=2", "unjudged: 2 layers cannot fill 4 stages; raise depth="),
        ("layout=dp4 batch_size=2", "unjudged: a batch of 2 rows cannot feed dp4"),
        ("layout=tp2_sp checks=[logits,decode]", "takes no sp; checks=[logits] leaves it out"),
        ("backend=megatron_te input=packed", "unjudged: matrix gives Transformer Engine"),
        ("backend=megatron_te input=packed layout=tp3", "unsupported: 8 heads do not divide"),
        ("backend=script_torch", "1 to run, 0 unsupported.\n"),
        ("backend=script_torch checks=[step,reload]", "(unjudged reload: "),
        ("backend=script_torch against=hf", "identical to it; against=null leaves it out"),
    ],
)
def test_only_what_does_not_exist_is_unsupported(run_matrix, folder, arguments, said):
    run = run_matrix("--config-dir", folder, "dry_run=true", *arguments.split())
    assert run.code == 0
    assert said in run.stdout


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("sweep", "models: qwen2\nexpect: {check: logits, reason: r}", "max_error is missing"),
        ("sweep", "models: qwen2\nexpect: {check: logits, reason: r, max_error: .inf}", "failure of logits"),
        (
            "backend",
            "known_faults: {reason: r, checks: [weights, logits], strict: false, max_error: .inf}",
            "failure of logits",
        ),
        ("backend", "accept_faults: windo_mask", "Did you mean 'window_mask'?"),
    ],
)
def test_an_entry_with_no_bound_or_a_wrong_name_is_refused(run_matrix, write, file, text, said):
    folder = write(f"{file}/ours.yaml", text).parents[1]
    choice = "+sweep=ours" if file == "sweep" else "backend=ours"
    run = run_matrix("--config-dir", folder, choice, "dry_run=true")
    assert run.code == 2
    assert said in run.stderr
