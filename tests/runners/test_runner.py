"""What does not fit a made-up machine is skipped, with the figure."""

import pytest

from runners.cell import CHECKS
from runners.launch.devices import Machine
from runners.runner import Runner


@pytest.mark.parametrize(("dtype", "kept"), [("bf16", CHECKS[:3]), ("fp32", ())])
def test_a_7b_model_in_23_gib(plan_cell, tmp_path, dtype, kept):
    machine = Machine(num_cores=2, memory=23 << 30, cpu_name="", gpus=())
    runner = Runner(None, None, machine, None, "cpu", None, 16)
    cell = plan_cell("model=qwen2-7b", f"dtype={dtype}", "layout=tp2")
    fitted, skipped = runner._fit(cell, tmp_path, {"megatron-core": "0.16.1"})
    assert fitted.runnable == kept
    assert set(skipped) == set(CHECKS) - set(kept)
    assert all("GiB of memory, and 23.0 GiB is free" in reason for reason in skipped.values())
