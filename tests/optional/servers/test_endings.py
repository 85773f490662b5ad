"""A real server that dies, hangs or is interrupted leaves no process, and listens only on loopback."""

import ipaddress
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.servers import NEEDS_SERVERS, planted

pytestmark = [*NEEDS_SERVERS, pytest.mark.parametrize("server", ["vllm", "sglang"])]
CELL = "model=qwen3", "backend=ours", "dtype=fp32", "new_tokens=2"


def living(pids):
    started = [int(file.name) for file in pids.iterdir() if file.name.isdigit()]
    assert len(started) > 1
    processes = [psutil.Process(pid) for pid in started if psutil.pid_exists(pid)]
    return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]


def test_a_crash_shows_its_exception(run_matrix, backend_folder, tmp_path, server):
    folder = backend_folder({"ours": planted(server, "crash", PLANTED_PIDS=str(tmp_path))})
    row = run_matrix("--config-dir", folder, *CELL).row("decode")
    assert row["status"] == "error" and "ZeroDivisionError: planted in the MLP" in row["reason"], row
    assert "memory" not in row["reason"]
    assert living(tmp_path) == []


def test_a_hang_is_an_error(run_matrix, backend_folder, tmp_path, server):
    backend = planted(server, "hang", PLANTED_PIDS=str(tmp_path)) | {"server_timeout": 150}
    row = run_matrix("--config-dir", backend_folder({"ours": backend}), *CELL).row("decode")
    assert row["status"] == "error" and "the server stalled" in row["reason"], row
    assert (tmp_path / "hangs").exists()
    assert living(tmp_path) == []


def test_ctrl_c_ends_a_server_that_was_on_loopback_alone(backend_folder, tmp_path, server):
    (pids := tmp_path / "pids").mkdir()
    folder = backend_folder({"ours": planted(server, "hang", PLANTED_PIDS=str(pids))})
    command = [sys.executable, "-m", "matrix", "--config-dir", folder, *CELL, f"out={tmp_path / 'out'}"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as driver:
        while not (pids / "hangs").exists():
            assert driver.poll() is None
            time.sleep(0.2)
        sockets = [found for process in living(pids) for found in process.net_connections("inet")]
        driver.send_signal(signal.SIGINT)
    hosts = {
        address.ip.removeprefix("::ffff:") for one in sockets for address in (one.laddr, one.raddr) if address
    }
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts), sockets
    time.sleep(1)
    assert living(pids) == []
