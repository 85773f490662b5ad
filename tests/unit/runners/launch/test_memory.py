"""Free memory under cgroups, laid out in files as the kernel does, and under Slurm's variables."""

import pytest

from runners.launch.machine import memory
from runners.launch.machine.memory import available_memory, granted_by_slurm, left_in_cgroups

MIB = 1 << 20
NO_LIMIT_IN_V1 = 9223372036854771712


@pytest.fixture
def left(write, tmp_path):
    def least(membership, mounts, files):
        write("proc/cgroup", membership)
        lines = [f"36 27 0:32 {top} {tmp_path}/{folder} rw shared:9 - {kind}" for top, folder, kind in mounts]
        write("proc/mountinfo", "\n".join(lines))
        for name, content in files.items():
            write(name, f"{content}\n")
        return min(left_in_cgroups(tmp_path / "proc"), default=None)

    return least


def test_v2_takes_the_tightest_ancestor_and_counts_the_file_cache_as_free(left):
    files = {
        "cg/slurm/memory.max": 5000,
        "cg/slurm/memory.current": 1000,
        "cg/slurm/job/memory.max": 1000,
        "cg/slurm/job/memory.current": 900,
        "cg/slurm/job/memory.stat": "file 700\nshmem 200\nactive_file 300\ninactive_file 200",
        "cg/slurm/job/task/memory.max": "max",
        "cg/slurm/other/memory.max": 1,
    }
    place = "0::/slurm/job/task", [("/", "cg", "cgroup2 cgroup2 rw")]
    assert left(*place, files) == 600
    assert left(*place, {"cg/slurm/memory.current": 4900}) == 100  # other jobs fill the level above
    assert left(*place, {"cg/slurm/job/task/memory.high": 50}) == 50


def test_v1_beside_other_controllers_and_an_empty_v2(left):
    mounts = [
        ("/", "cpu", "cgroup cgroup rw,cpu"),
        ("/", r"the\040memory", "cgroup cgroup rw,memory"),
        ("/", "unified", "cgroup2 cgroup2 rw"),
    ]
    files = {
        "the memory/job/memory.limit_in_bytes": 1000,
        "the memory/job/memory.usage_in_bytes": 900,
        "the memory/job/memory.stat": "inactive_file 0\ntotal_active_file 100\ntotal_inactive_file 200",
        "the memory/job/step/memory.limit_in_bytes": NO_LIMIT_IN_V1,
    }
    assert left("4:memory:/job/step\n1:cpu:/elsewhere\n0::/", mounts, files) == 400


def test_a_container_that_sees_only_its_own_cgroup(left):
    files = {
        "cg/memory.limit_in_bytes": NO_LIMIT_IN_V1,
        "cg/memory.usage_in_bytes": 100,
        "cg/memory.stat": "hierarchical_memory_limit 800",
    }
    assert left("4:memory:/pod/box", [("/pod/box", "cg", "cgroup cgroup rw,memory")], files) == 700


@pytest.mark.parametrize(("own", "top"), [("/ours", "/theirs"), ("/../ours", "/")])
def test_the_limit_of_another_cgroup_is_not_ours(left, own, top):
    assert left(f"0::{own}", [(top, "cg", "cgroup2 cgroup2 rw")], {"cg/memory.max": 1}) is None


def test_a_system_without_cgroups(tmp_path):
    assert not list(left_in_cgroups(tmp_path))


@pytest.mark.parametrize(
    ("env", "granted"),
    [
        ({"SLURM_MEM_PER_NODE": "300", "SLURM_CPUS_ON_NODE": "4"}, 300 * MIB),
        ({"SLURM_MEM_PER_CPU": "300", "SLURM_CPUS_ON_NODE": "4"}, 1200 * MIB),
        ({"SLURM_MEM_PER_GPU": "300", "SLURM_GPUS_ON_NODE": "2"}, 600 * MIB),
        ({"SLURM_MEM_PER_NODE": "0"}, None),
        ({"SLURM_MEM_PER_CPU": "300"}, None),
        ({"SLURM_MEM_PER_NODE": "lots"}, None),
    ],
)
def test_what_slurm_granted(env, granted):
    assert granted_by_slurm(env) == granted


def test_the_least_figure_counts_and_none_is_negative(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")  # less than this process holds
    assert available_memory() == 0
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    monkeypatch.setattr(memory, "left_in_cgroups", lambda _: [7 * MIB, 5 * MIB])
    assert available_memory() == 5 * MIB
