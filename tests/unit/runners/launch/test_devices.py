"""Placement, on a made-up inventory."""

import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from fractions import Fraction

import pytest

from runners.launch.cluster import share_out
from runners.launch.machine.devices import Gpu, Machine, visible_gpus
from runners.launch.machine.pool import Demand, GpuLender, Pool

GPUS = tuple(Gpu(f"GPU-{letter * 8}", "made up", 80 << 30) for letter in "abcdefgh")
MACHINE = Machine(num_cores=64, memory=1 << 40, cpu_name="", gpus=GPUS)


@pytest.fixture(autouse=True)
def own_lock_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.parametrize(
    ("variable", "indices"),
    [
        (None, range(8)),
        ("", []),
        ("3, 1", [3, 1]),
        ("GPU-cccccccc,GPU-a", [2, 0]),
        ("0,-1,2", [0]),
        ("1,9,2", [1]),
        ("GPU-", []),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(variable, indices):
    env = {} if variable is None else {"CUDA_VISIBLE_DEVICES": variable}
    assert visible_gpus(GPUS, env) == tuple(GPUS[index] for index in indices)


def test_no_gpu_is_shared_within_a_run_or_between_two():
    pools, in_use, lock, busiest = [Pool(MACHINE), Pool(MACHINE)], [], threading.Lock(), []
    sizes = random.Random(0).choices([1, 1, 2, 4, 8], k=30)

    def run(number):
        with pools[number % 2].lend(Demand(1, 1, sizes[number])) as uuids:
            with lock:
                assert len(uuids) == sizes[number]
                assert not set(uuids) & set(in_use)
                in_use.extend(uuids)
                busiest.append(len(in_use) - len(uuids))
            time.sleep(0.02)
            with lock:
                in_use[:] = set(in_use) - set(uuids)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(run, range(len(sizes))))
    assert max(busiest) > 0  # cells did run side by side


def test_a_runs_cells_fill_the_least_busy_gpu_and_keep_other_runs_off_it():
    ours, theirs, half = GpuLender("ab"), GpuLender("ab"), Fraction(1, 2)
    assert [ours.take(1, half) for _ in range(5)] == [("a",), ("b",), ("a",), ("b",), None]
    ours.give_back("a", half)
    assert theirs.take(1, half) is None
    ours.give_back("a", half)
    assert theirs.take(2, half) is None
    assert theirs.take(1, half) == ("a",)


@pytest.mark.parametrize(
    ("num_ranks", "shares"), [(8, (8,)), (16, (8, 8)), (12, (6, 6)), (9, (5, 4)), (40, (10, 10, 10, 10))]
)
def test_ranks_spread_over_as_few_of_four_nodes_as_will_do(num_ranks, shares):
    assert share_out(num_ranks, 8, 4) == shares


@pytest.mark.parametrize("threads", [(False, False), (True, False), (False, True)])
def test_a_core_is_lent_twice_unless_a_cell_has_threads(threads):
    def give_up():
        raise TimeoutError

    pool = Pool(MACHINE)
    first, second = (Demand(MACHINE.num_cores, 1, 0, has_threads=has_threads) for has_threads in threads)
    waits = pytest.raises(TimeoutError) if any(threads) else nullcontext()
    with pool.lend(first), waits, pool.lend(second, give_up) as gpus:
        assert gpus == ()
