import shlex

import pytest

pytestmark = pytest.mark.commands

CELL = "qwen2-bf16-pp2_dp2_zero1-ours-padded"


@pytest.fixture(scope="module")
def failed(run_planted, backend_folder):
    patches = ["planted_bits.do_nothing", "planted_bits.see_padding_beyond_first_replica"]
    options = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "bucket_size": 9000}
    folder = backend_folder({"ours": {"patches": {"after_build": patches}, "options": options}})
    cells = ["backend=ours dtype=bf16 layout=pp2_dp2_zero1 input=padded checks=[weights,logits]"]
    return run_planted(cells, "--config-dir", folder)


def test_it_keeps_just_what_the_fault_needs(failed, run_matrix):
    run = run_matrix(failed.out, CELL, module="matrix.shrink")
    assert run.code == 0, run.stderr
    *_, needs, _, command = run.stdout.splitlines()
    assert needs == "The fault needs dp, the patch planted_bits.see_padding_beyond_first_replica and padding."
    assert {"layout=dp2", "dtype=fp32", "input=padded", "depth=1"} <= set(shlex.split(command))
    again = run_matrix(*shlex.split(command)[3:])
    assert again.statuses() == {"logits": "fail"}
    assert again.result()["cell"]["backend"]["options"] == {}
    report = (failed.out / "shrunk" / CELL / "logits.md").read_text()
    assert command in report
    assert f"megatron-core {again.result()['versions']['megatron-core']}" in report
    assert f"Ratio {float(again.row('logits')['ratio']):.3g}, limit 16" in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([CELL[:-1]], f"Did you mean '{CELL}'?"), ([CELL, "--check", "weights"], "weights did not fail")],
)
def test_a_wrong_request_is_refused(failed, run_matrix, arguments, message):
    run = run_matrix(failed.out, *arguments, module="matrix.shrink")
    assert run.code == 2
    assert message in run.stderr
