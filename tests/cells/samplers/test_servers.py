import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from runners.backends.server.command import unfilled_command
from runners.backends.server.process import ServerProcess, free_port
from runners.backends.spec import spec_of
from runners.errors import UsageError
from tests.conftest import SUPPORT

STAND_IN = SUPPORT / "stand_in.py"
KEY = "sk-planted-0123456789"
REASONS = {
    "dies_at_start": "the server died before it was ready: exited with code 1. Its last line: no such flag",
    "dies": "the server died while it generated: exited with code 3. Its last line: the kernel crashed",
    "raises": "the server died while it generated. It raised KeyError: 'w13'",
    "never_ready": "the server stalled: it was not ready on its port after 3 s",
    "stalls": "the server stalled: no answer to /v1/completions in 2 s",
    "truncates": "2 of 4 tokens, with the finish reason length",
    "no_log_probs": "the server answered prompt 1 without log-probabilities",
    "echoes_key": 'HTTP 500: {"error": "Bearer [redacted]"}',
    "outlasts_job": "killed by SIGKILL",
}


@pytest.fixture(scope="module")
def pids(tmp_path_factory):
    return tmp_path_factory.mktemp("pids")


@pytest.fixture(scope="module")
def run(run_matrix, tmp_path_factory, tiny_checkpoint, pids):
    (folder := tmp_path_factory.mktemp("conf") / "backend").mkdir()
    files = {habit: f"serve: python {STAND_IN} {habit} {{port}} {pids}" for habit in [*REASONS, "guesses"]}
    files["never_ready"] += "\nserver_timeout: 3"
    files["stalls"] += "\nserver_timeout: 2"
    files["absent"] = "serve: no-such-server --port {port}"
    port, own_pids = free_port(), tmp_path_factory.mktemp("running")
    files["running"] = f"url: http://127.0.0.1:{port}/v1"
    for name, text in files.items():
        # All get one `env`, since each other one would cost a fresh interpreter.
        (folder / f"{name}.yaml").write_text(f"{text}\nenv: {{MATRIX_API_KEY: {KEY}}}")
    with subprocess.Popen([sys.executable, STAND_IN, "runs", str(port), own_pids]) as running:
        try:
            yield run_matrix(
                *("--config-dir", folder.parent, f"backend={','.join(files)}", f"model={tiny_checkpoint}"),
                *("dtype=fp32", "new_tokens=4"),
            )
            assert running.poll() is None, "a server that matrix did not start was stopped"
        finally:
            for process in [*psutil.Process(running.pid).children(), running]:
                process.kill()


@pytest.mark.parametrize("habit", REASONS)
def test_a_broken_server_is_an_error_that_says_why(run, habit):
    row = run.row("decode", backend=habit)
    assert row["status"] == "error"
    assert REASONS[habit] in row["reason"]


@pytest.mark.parametrize("backend", ["guesses", "running"])
def test_a_whole_answer_is_judged(run, backend):
    assert run.statuses(backend=backend) == {"decode": "fail"}
    assert run.row("decode", backend=backend)["where"] == "generated token 1"


def test_a_server_that_is_not_installed_is_a_skip(run):
    row = run.row("decode", backend="absent")
    assert (row["status"], row["reason"]) == ("skip", "no-such-server is not installed")


def test_the_key_is_in_no_file_and_no_output(run):
    texts = {path: path.read_bytes() for path in run.out.rglob("*") if path.is_file()}
    assert any(b"api_key=[redacted]" in text for text in texts.values())
    assert [name for name, text in texts.items() if KEY.encode() in text] == []
    assert KEY not in run.stdout + run.stderr


def test_every_server_is_stopped_with_its_workers(run, pids):
    def is_alive(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    assert {file.stem for file in pids.iterdir()} == {*REASONS, "guesses"}
    assert [file.name for file in pids.iterdir() if is_alive(int(file.suffix[1:]))] == []


def test_a_server_beyond_loopback_is_refused(monkeypatch, tmp_path):
    listener = SimpleNamespace(status=psutil.CONN_LISTEN, laddr=SimpleNamespace(ip="0.0.0.0", port=1))
    monkeypatch.setattr(psutil.Process, "net_connections", lambda *_: [listener], raising=False)
    server = ServerProcess(["sleep", "60"], tmp_path)
    try:
        with pytest.raises(UsageError, match="other machines can reach it"):
            server.wait_until(lambda: True, port=1, timeout=1)
    finally:
        server.stop()


def load(write, text):
    return load_backend(Catalog([write("backend/ours.yaml", text).parents[1]]), "ours")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("serve: server", "it has no {port}"),
        ("serve: server {port} {modle}", "Did you mean 'model'"),
        ("serve: server {port} {gguf}", "Unknown placeholder 'gguf'"),
        ("serve: server {port} --host 0.0.0.0", "loopback only"),
        ("serve: A=1 server {port}", "Variables go in `env`"),
        (f"serve: server {{port}} --api-key={KEY}", "takes no --api-key"),
        (f"extends: vllm\noptions: {{api_key: {KEY}}}", "takes no --api-key"),
        (f"url: http://me:{KEY}@127.0.0.1:1", "takes no password"),
        ("url: 127.0.0.1:1", "http://HOST:PORT"),
        ("url: http://127.0.0.1:1\noptions: {a: 1}", "no effect beside `url`"),
        ("url: http://127.0.0.1:1\nserve: server {port}", "Keep one"),
        ("extends: hf\nserve: server {port}", "need a server's protocol"),
        ("extends: vllm\nmust_call: a.b", "`must_call` has no effect on a server"),
    ],
)
def test_a_bad_file_is_refused_without_its_secret(write, text, message):
    with pytest.raises(UsageError) as error:
        load(write, text)
    assert message in str(error.value)
    assert KEY not in str(error.value)


def test_vllm_is_kept_to_loopback(write):
    assert unfilled_command(load(write, "serve: vllm serve {model} --port {port}"))[-2:] == [
        "--host",
        "127.0.0.1",
    ]


def test_an_option_replaces_an_inherited_flag(write):
    command = " ".join(unfilled_command(load(write, "extends: llama_cpp\noptions: {cache-type-k: q8_0}")))
    assert "--cache-type-k q8_0 --cache-type-v {ggml_type}" in command


def test_a_running_server_needs_no_gpu_and_keeps_its_weights(write):
    backend = load(write, "extends: vllm\nurl: http://127.0.0.1:1")
    assert (backend.serve, backend.options) == (None, {})
    assert (spec_of(backend).needs_gpu, spec_of(backend).methods) == (False, ("generate",))
