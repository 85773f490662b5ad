"""What only a GPU would show, as far as a CPU can ask about it."""

from datetime import timedelta
from types import SimpleNamespace

import torch

from runners.backends.rank.job import join_ranks
from runners.backends.server.process import ServerProcess
from runners.launch.gpu.staging import message_operators


def test_ranks_wait_for_each_other_in_the_store_as_long_as_in_a_collective(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    given = {}
    job = SimpleNamespace(device="cuda", shares_gpus=False, folder=tmp_path)
    join_ranks(job, lambda _backend, **options: given.update(options))
    assert given["store"].timeout == given["timeout"] == timedelta(days=1)


def test_a_collective_that_a_later_torch_adds_is_staged():
    library = torch.library.Library("c10d", "FRAGMENT")
    library.define("newer_(Tensor output, Tensor input) -> __torch__.torch.classes.c10d.Work")
    staged = message_operators().keys()
    assert staged >= {"newer_", "allreduce_", "barrier", "send", "recv_"}
    assert "monitored_barrier_" not in staged


def test_a_server_finds_the_ninja_beside_it(write, tmp_path):
    ninja, server = write("bin/ninja", ""), write("bin/server", "#!/bin/sh\ncommand -v ninja > found\n")
    for program in (ninja, server):
        program.chmod(0o755)
    ServerProcess([str(server)], tmp_path)._process.wait()
    assert (tmp_path / "found").read_text().strip() == str(ninja)
