"""`watch=true` runs again what an edit has touched, and never shows a verdict of stale code."""

import csv
import json
import signal
import subprocess
import sys

import psutil
import pytest

pytestmark = pytest.mark.commands
PATCH = """
import knob

def apply(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * knob.FACTOR * {})
"""
OURS = "extends: hf\npreload: [runners.backends.hf.engine, knob]\npatches: {after_build: [patch.apply]}\n"


@pytest.fixture
def driver(tmp_path, write):
    write("knob.py", "FACTOR = 1")
    write("patch.py", PATCH.format(1))
    (tmp_path / "backend").mkdir()
    write("backend/ours.yaml", OURS + f"env: {{PYTHONPATH: {tmp_path}}}")
    cells = "model=llama", "backend=ours,hf", "dtype=fp32", "checks=[logits]"
    command = [
        sys.executable,
        "-m",
        "matrix",
        "--config-dir",
        tmp_path,
        *cells,
        f"out={tmp_path}/out",
        "watch=true",
    ]
    with psutil.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        yield process
        if process.poll() is None:
            process.terminate()


def test_each_edit_gets_its_verdict(driver, tmp_path, write):
    def next_round():
        lines = []
        while not (line := driver.stdout.readline()).startswith("Watching"):
            assert line, "".join(lines)
            lines.append(line)
        return "".join(lines)

    def status():
        with (tmp_path / "out/parity.csv").open() as file:
            return next(row["status"] for row in csv.DictReader(file) if row["backend"] == "ours")

    def seconds_of_untouched_cell():
        return json.loads(next(tmp_path.glob("out/cells/*-hf-*/result.json")).read_text())["seconds"]

    next_round()
    assert status() == "pass"
    seconds, parents = seconds_of_untouched_cell(), set(driver.children())

    write("patch.py", PATCH.format(2))
    assert "Changed: patch.py" in next_round() and status() == "fail"
    write("patch.py", "def apply(")
    assert "SyntaxError" in next_round() and status() == "error"
    write("backend/ours.yaml", "extends: [")
    assert "error: " in next_round() and not (tmp_path / "out/parity.csv").exists()
    write("patch.py", PATCH.format(1))
    next_round()
    write("backend/ours.yaml", OURS + f"env: {{PYTHONPATH: {tmp_path}}}")
    next_round()
    assert status() == "pass" and set(driver.children()) == parents

    write("knob.py", "FACTOR = 2")  # which one parent has imported
    next_round()
    assert status() == "fail" and len(parents - set(driver.children())) == 1
    assert seconds_of_untouched_cell() == seconds

    family = driver.children(recursive=True)
    driver.send_signal(signal.SIGINT)
    assert driver.wait(30) == 130 and not any(process.is_running() for process in family)
