import math

import pytest

from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from matrix.config.files.paths import ROOT
from runners.cell import KnownFault, Workaround
from runners.execute.retries.known_faults import applies, apply_known_faults, mark_expected
from runners.result import CheckResult

PINNED = {"megatron-core": "0.16.1"}


@pytest.mark.parametrize(
    ("layout", "beside", "num_faults"),
    [
        ("pp2_vp2", {}, 0),
        ("dp2_zero1", {}, 1),
        ("dp2_zero1", {"transformer-engine": "2.9.0"}, 0),
        ("dp2_zero1", {"apex": "0.1"}, 0),
    ],
)
def test_megatrons_faults_hold_on_a_gpu_unless_another_adam_is_there(plan_cell, layout, beside, num_faults):
    cell = plan_cell(f"layout={layout}")
    holding = [applies(fault, cell, "cuda", PINNED | beside) for fault in cell.backend.known_faults]
    assert sum(holding) == num_faults


@pytest.mark.parametrize(
    "file", sorted((ROOT / "conf" / "backend").glob("*.yaml")), ids=lambda file: file.stem
)
def test_a_shipped_workaround_changes_no_setting_of_the_cell(file):
    for fault in load_backend(Catalog(), file.stem).known_faults:
        if fault.name == "litgpt_microbatch_means":  # the same command runs with that mean declared
            assert (
                load_backend(Catalog(), "stack_litgpt_lora").script
                == load_backend(Catalog(), file.stem).script
            )
            continue
        if fault.name == "blockwise_muon":  # it is by design, so only another mode avoids it
            assert fault.workaround == Workaround(options={"muon_tp_mode": "duplicated"})
            continue
        patches = fault.workaround.model_dump(include={"before_build", "after_build"})
        assert any(patches.values()) and fault.workaround == Workaround(**patches), fault.reason


@pytest.mark.parametrize(("layout", "holds"), [("tp2", True), ("tp2_dp2", False)])
def test_the_qk_norm_fault_needs_a_gradient_that_fsdp_does_not_take_away(plan_cell, layout, holds):
    cell = plan_cell("backend=hf", "model=qwen3", f"layout={layout}", "checks=[grads]")
    assert applies(cell.backend.known_faults[0], cell, "cpu", {"transformers": "5.27.1"}) == holds


@pytest.mark.parametrize(
    ("keys", "first", "control", "verdict"),
    [
        ({}, "pass", None, "xpass"),
        ({"strict": False}, "pass", None, "pass"),
        ({"strict": False}, "fail", "fail", "fail"),
        ({}, "error", None, "error"),
        ({"crashes": True}, "error", "pass", "xfail"),
        ({"crashes": True}, "error", "error", "error"),
        ({"crashes": True}, "error", "fail", "fail"),
    ],
)
def test_only_a_passing_control_excuses_a_fault_that_is_rare_or_crashes(
    plan_cell, keys, first, control, verdict
):
    def results(status):
        return grads(status, largest_error=1)

    fault = KnownFault(
        reason="Known", checks=["grads"], max_error=2, workaround={"after_build": ["undo"]}, **keys
    )
    weighed = apply_known_faults(
        plan_cell("checks=[grads]"), [fault], results(first), lambda _: results(control)
    )
    assert weighed["grads"].status == verdict


def grads(status, **figures):
    return {"grads": CheckResult(check="grads", status=status, **figures)}


@pytest.mark.parametrize(
    ("figures", "covers_nan", "verdict"),
    [
        ({"largest_error": 2}, False, "xfail"),
        ({"largest_error": 3}, True, "fail"),
        ({"largest_error": 1, "has_nan": True}, False, "fail"),
        ({"largest_error": math.inf, "has_nan": True}, True, "xfail"),
    ],
)
def test_an_entry_covers_only_what_it_says(plan_cell, figures, covers_nan, verdict):
    fault = KnownFault(reason="Known", checks=["grads"], max_error=2, strict=False, covers_nan=covers_nan)
    results = grads("fail", **figures)
    assert apply_known_faults(plan_cell("checks=[grads]"), [fault], results, None)["grads"].status == verdict
    assert mark_expected(results["grads"], fault).status == verdict


@pytest.mark.parametrize(
    ("cures", "verdict", "said"),
    [({"first"}, "xfail", "first"), ({"first", "second"}, "fail", "accept_faults: [second]")],
)
def test_accepting_one_fault_accepts_no_other(plan_cell, cures, verdict, said):
    def measure(control):
        return grads("pass" if cures <= set(control.backend.patches.after_build) else "fail")

    first, second = (
        KnownFault(name=name, reason=name, checks=["grads"], max_error=2, workaround={"after_build": [name]})
        for name in ("first", "second")
    )
    faults = [first, second.but(is_accepted=False)]
    result = apply_known_faults(plan_cell("checks=[grads]"), faults, grads("fail", largest_error=1), measure)[
        "grads"
    ]
    assert result.status == verdict
    assert said in result.reason


@pytest.mark.parametrize("status", ["pass", "fail", "unjudged"])
def test_a_fault_that_is_not_accepted_changes_no_status(plan_cell, status):
    fault = KnownFault(
        reason="Known", checks=["grads"], max_error=2, workaround={"after_build": ["undo"]}, is_accepted=False
    )
    weighed = apply_known_faults(
        plan_cell("checks=[grads]"), [fault], grads(status), lambda _: grads("timeout")
    )
    assert weighed["grads"].status == status
