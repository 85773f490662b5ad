import pytest

pytestmark = pytest.mark.commands


@pytest.fixture(scope="module")
def index(wheel_index):
    return wheel_index({"1.0": "FACTOR = 1", "1.1": None, "1.2": "raise OSError", "1.10": "FACTOR = 1.1"})


@pytest.fixture(scope="module")
def folder(backend_folder):
    fault = {"reason": "Known", "checks": ["logits"], "max_error": 9, "versions": {"knob": ">1"}}
    ours = {
        "extends": "hf",
        "patches": {"after_build": ["planted_bits.scale_by_knob"]},
        "known_faults": [fault],
    }
    pinned = {f"at_{end}": {"extends": "ours", "pip": [f"knob==1.{end}"]} for end in (0, 1)}
    unseen = {"_target_": "knob.Engine", "pip": "knob==7"}
    return backend_folder({"ours": ours, "unseen": unseen, **pinned})


@pytest.mark.slow
def test_it_sees_through_a_known_fault_and_says_what_it_passed_over(run_matrix, index, folder):
    cell = (
        "--config-dir",
        folder,
        "--config-dir",
        "tests/support/conf",
        "backend=ours",
        "checks=[logits,replicas]",
    )
    run = run_matrix("knob", "1.10", "1.0", "--", *cell, module="matrix.bisect", env=index)
    assert run.code == 0, run.stdout + run.stderr
    assert run.stdout.splitlines()[-1] == (
        "knob 1.10 is the first release whose verdict differs: logits went from pass to fail. "
        "The change may lie in 1.1, 1.2, which did not run."
    )
    assert "knob 1.1: passed over: error: pip could not install knob==1.1" in run.stdout
    assert "knob 1.2: passed over: error: ranks: OSError" in run.stdout


def test_a_failed_install_costs_only_its_row(run_planted, index, folder):
    run = run_planted(
        ["backend=[at_0,at_1] checks=[logits]", "backend=unseen layout=tp2 checks=[logits]"],
        "--config-dir",
        folder,
        env=index,
    )
    assert [row["status"] for row in run.rows] == ["pass", "error", "error"]
    assert run.result(backend="at_0")["versions"]["knob"] == "1.0"
    assert "absent-package" in run.row("logits", backend="at_1")["reason"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["knob", "1.0", "1.3", "--", "backend=hf"], "Unknown release of knob '1.3'"),
        (["knob", "1.0", "new", "--", "backend=hf"], "Write a release as 0.19.2"),
        (["knob", "1.0", "1.2", "--"], "Name the cell after --"),
    ],
)
def test_a_wrong_request_is_refused(run_matrix, index, arguments, message):
    run = run_matrix(*arguments, module="matrix.bisect", env=index)
    assert run.code == 2
    assert message in run.stderr
