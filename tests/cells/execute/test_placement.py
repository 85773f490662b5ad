"""Where a cell runs on a made-up machine, and what is skipped there."""

import re
from fractions import Fraction
from pathlib import Path

import pytest

from runners.cell import CHECKS
from runners.execute.fitting import sizing
from runners.execute.fitting.placement import Placement
from runners.launch.machine.devices import Gpu, Machine


def with_gpus(count, ranks_per_gpu=None, gib=80):
    gpus = tuple(Gpu(f"GPU-{number}", "made up", gib << 30, number) for number in range(count))
    return Placement(Machine(64, 1 << 42, "", gpus), "cuda", 16, ranks_per_gpu)


@pytest.mark.parametrize(("dtype", "kept"), [("bf16", CHECKS[:3]), ("fp32", ())])
def test_a_7b_model_in_23_gib(plan_cell, tmp_path, dtype, kept):
    placement = Placement(Machine(num_cores=2, memory=23 << 30, cpu_name="", gpus=()), "cpu", 16, None)
    fitted, skipped = placement.fit(plan_cell("model=qwen2-7b", f"dtype={dtype}", "layout=tp2"), tmp_path)
    assert fitted.runnable == kept
    assert set(skipped) == set(CHECKS) - set(kept)
    assert all("GiB of memory, and 23.0 GiB is free" in reason for reason in skipped.values())
    assert all(reason.startswith("the engine needs") for reason in skipped.values())


def test_a_skip_names_the_largest_depth_that_fits(plan_cell, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "disk_bytes", lambda cell: 0)
    placement = Placement(Machine(num_cores=2, memory=23 << 30, cpu_name="", gpus=()), "cpu", 16, None)

    def skipped(*depth):
        return placement.fit(
            plan_cell("model=qwen2-7b", "dtype=bf16", "checks=[grads,step]", *depth), tmp_path
        )[1]

    depth = int(re.search(r"depth=(\d+) would fit", skipped()["grads"])[1])
    assert list(skipped(f"depth={depth}")) == ["step"]
    assert "grads" in skipped(f"depth={depth + 1}")


@pytest.mark.parametrize(
    ("layout", "num_gpus", "device", "reloads_into"),
    [
        ("single", 1, "cuda", "single"),
        ("single", 2, "cuda", "pp2"),
        ("tp2_pp2", 1, "cuda-shared", "single"),
        ("tp2_pp2", 3, "cuda-shared", "single"),
        ("tp2_pp2", 4, "cuda", "single"),
        ("tp2", 1, "cuda-shared", "pp2"),
    ],
)
def test_ranks_share_only_where_gpus_are_too_few(plan_cell, tmp_path, layout, num_gpus, device, reloads_into):
    placement = with_gpus(num_gpus)
    fitted, skipped = placement.fit(plan_cell(f"layout={layout}"), tmp_path)
    assert (skipped, placement.device_label(fitted)) == ({}, device)
    assert [each.layout.name for each in fitted.reloads] == [reloads_into]


@pytest.mark.parametrize(
    ("placement", "said"),
    [
        (with_gpus(1, ranks_per_gpu=1), "needs 4 GPUs at ranks_per_gpu=1, and this machine has 1"),
        (with_gpus(1, ranks_per_gpu=3), "needs 2 GPUs at ranks_per_gpu=3, and this machine has 1"),
        (with_gpus(1, gib=4), "GiB of memory on a GPU, and 4.0 GiB is free"),
        (with_gpus(0), "needs 1 GPU, and this machine has 0"),
    ],
)
def test_ranks_that_do_not_fit_the_gpus_are_skipped(plan_cell, tmp_path, placement, said):
    fitted, skipped = placement.fit(plan_cell("layout=tp2_pp2"), tmp_path)
    assert not fitted.runnable
    assert said in skipped["logits"]


def test_only_miniatures_without_nccl_between_them_run_side_by_side(plan_cell):
    miniature, real = (
        plan_cell(f"model={name}", "layout=tp2", "checks=[logits]") for name in ("qwen2", "qwen2-7b")
    )
    assert with_gpus(1).demand(miniature).gpu_share < Fraction(1, 16)
    assert with_gpus(1, ranks_per_gpu=4).demand(miniature).gpu_share == Fraction(1, 2)
    reloads_over_nccl = plan_cell("backend=deepspeed", "layout=pp2_dp2")
    assert with_gpus(2).demand(reloads_over_nccl).gpu_share == 1
    assert with_gpus(2).demand(miniature).gpu_share == with_gpus(1).demand(real).gpu_share == 1


def test_a_full_disk_is_no_skip(plan_cell):
    with pytest.raises(OSError, match="No space left"):
        with_gpus(1).fit(plan_cell("layout=single"), Path("/proc"))  # it has no free block


def test_the_ranks_that_reload_must_fit_too(plan_cell):
    placement = Placement(Machine(num_cores=2, memory=23 << 30, cpu_name="", gpus=()), "cpu", 16, None)

    def memory(layout):
        cell = plan_cell(
            "model=qwen2-7b", "dtype=bf16", "depth=2", "checks=[reload]", f"reload_layout={layout}"
        )
        return placement.demand(placement.with_one_reload(cell)).memory

    assert memory("dp2") > 1.9 * memory("single")
