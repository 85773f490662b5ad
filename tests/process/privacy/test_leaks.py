"""Made-up secrets and rows are planted wherever a user can put one, and then looked for in every byte."""

import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from runners.base.records import file_digest

pytestmark = pytest.mark.commands


def made_up(name):
    return "Zq" + hashlib.sha256(name.encode()).hexdigest()[:14]


PLACES = """
    env env_url reference in_option on_command_line ambient gh_pat flag plain_flag url query server_flag
    server_option in_config pip_query pip_reference in_file row script_row
"""
S = {name: made_up(name) for name in PLACES.split()}
SENTENCES = "the patient in bed {} was given a second dose", "invoice {} is owed by the widow next door"
TALKS = """
import os, pathlib, time
def talk(model):
    print(dict(os.environ), os.environ["STORE"].split(":")[2].split("@")[0], flush=True)
    print("row:", repr(open(os.environ["ROWS"]).readline()), flush=True)
    pathlib.Path(__file__).with_name("password").read_text()
def wait(model):
    talk(model)
    print("now waiting", flush=True)
    time.sleep(600)
"""
SCRIPT = """
import json, os, sys
print(sys.argv, *sys.argv, os.environ, sep="\\n")
print(open(os.path.join(os.path.dirname(__file__), "run.yaml")).read().split()[1])
row = json.loads(open(sys.argv[sys.argv.index("--data") + 1]).readline())["text"]
raise ValueError(f"cannot use {row} with {sys.argv[1:]}")
"""


class NotFound(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)


class Planted:
    def __init__(self, folder, port):
        self.folder, self.out, self.summary = folder, folder / "out", folder / "summary.md"
        rows = folder / f"{S['on_command_line']}.jsonl"
        for file, sentence, mark in zip(
            (rows, folder / "own.jsonl"), SENTENCES, ("row", "script_row"), strict=True
        ):
            texts = (f"{sentence.format(S[mark])}, case {number}" for number in range(8))
            file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        for name, text in {"talks.py": TALKS, "train.py": SCRIPT, "password": S["in_file"]}.items():
            (folder / name).write_text(text)
        (folder / "run.yaml").write_text(f"hub_token: {S['in_config']}")
        env = {"COLOUR": S["env"], "STORE": f"s3://me:{S['env_url']}@bucket", "SHAPE": "${oc.env:ONE}"}
        flags = f"--hub_token {S['flag']} --notify={S['plain_flag']} --tag ${{oc.env:TWO}}"
        flags += " --data own.jsonl run.yaml"
        url = f"https://me:{S['url']}@example.org/data?sig={S['query']}"
        server = "import sys; sys.exit(str(sys.argv))"
        wheel = f"http://127.0.0.1:{port}/knob-1.0-py3-none-any.whl?a={S['pip_query']}&b=${{oc.env:THREE}}"
        backends = {
            "talks": {"extends": "hf", "env": env, "patches": {"after_build": "talks.talk"}},
            "waits": {"extends": "hf", "env": env, "patches": {"after_build": "talks.wait"}},
            "script": {"script": f"train.py {flags} --from {url} --learning_rate 1e-3"},
            "server": {
                "serve": [sys.executable, "-c", server, "{port}", "--badge", S["server_flag"]],
                "options": {"pin": S["server_option"]},
            },
            "installs": {"extends": "hf", "pip": f"knob @ {wheel}"},
        }
        (folder / "backend").mkdir()
        for name, fields in backends.items():
            (folder / "backend" / f"{name}.yaml").write_text(yaml.safe_dump(fields))
        self.env = {
            "ROWS": str(rows),
            "ONE": S["reference"],
            "TWO": S["in_option"],
            "THREE": S["pip_reference"],
            "WEATHER": S["ambient"],
            "GH_PAT": S["gh_pat"],
            "GITHUB_STEP_SUMMARY": str(self.summary),
            "no_proxy": "127.0.0.1",
        }

    def command(self, *backends):
        more = {"talks": "checks:logits,input:'${oc.env:ROWS}'", "server": "checks:decode"}
        cells = ",".join(f"{{backend:{name},{more.get(name, 'checks:logits')}}}" for name in backends)
        return "--config-dir", str(self.folder), f"sweep.include=[{cells}]", "timeout=900"

    def found(self, out, terminal):
        texts = {str(path): path.read_bytes() for path in (*out.rglob("*"), self.summary) if path.is_file()}
        texts |= {"the terminal": terminal.encode(), "a name": "\n".join(map(str, out.rglob("*"))).encode()}
        wanted = S | {"words": "given a second dose", "script's words": "the widow next door"}
        wanted["digest"] = file_digest(self.folder / "password")
        return [
            (name, place)
            for place, text in texts.items()
            for name, value in wanted.items()
            if value.lower().encode() in text.lower()
        ]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    with HTTPServer(("127.0.0.1", 0), NotFound) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        yield Planted(tmp_path_factory.mktemp("planted"), index.server_port)
        index.shutdown()


@pytest.fixture(scope="module")
def multirun(planted, run_matrix):
    command = planted.command("talks", "script", "server", "installs")
    return run_matrix("-m", *command, "hydra/launcher=submitit_local", out=planted.out, env=planted.env)


def test_nothing_is_found_after_a_multirun_that_passes_and_fails(planted, multirun):
    statuses = {row["backend"]: row["status"] for row in multirun.rows}
    assert statuses == {"talks": "pass", "script": "error", "server": "error", "installs": "error"}
    assert planted.found(multirun.out, multirun.stdout + multirun.stderr) == []


def test_what_is_left_still_explains(multirun):
    talks, script = (multirun.result(backend=name) for name in ("talks", "script"))
    env = talks["cell"]["backend"]["env"]
    assert env == {"COLOUR": "[redacted]", "STORE": "[redacted]", "SHAPE": "${oc.env:ONE}"}
    assert talks["cell"]["input"]["prompts"][0].startswith("sha256:")
    assert len(talks["cell"]["input"]["origin"]["places"]) == 8
    assert "'WEATHER': '[redacted]'" in (multirun.out / "cells" / talks["id"] / "rank0.log").read_text()
    assert " ".join(script["cell"]["backend"]["script"]["arguments"]) == (
        "--hub_token [redacted] --notify=[redacted] --tag ${oc.env:TWO} --data own.jsonl run.yaml "
        "--from https://me:[redacted]@example.org/data?sig=[redacted] --learning_rate 1e-3"
    )
    assert "ValueError: cannot use [redacted]" in script["checks"][0]["reason"]
    assert "'--badge', '[redacted]'" in multirun.row("decode", backend="server")["reason"]
    assert "404" in multirun.row("logits", backend="installs")["reason"]
    assert list(multirun.out.glob("hydra/*/.submitit/*/*.err"))


def test_nothing_is_found_after_a_kill_and_resume_keeps_its_cell(planted, multirun, tmp_path):
    out, terminal = tmp_path / "out", tmp_path / "terminal"
    shutil.copytree(multirun.out, out)
    command = [sys.executable, "-m", "matrix", "-m", *planted.command("talks", "waits"), "resume=true"]
    with terminal.open("w") as file:
        driver = subprocess.Popen(
            [*command, f"out={out}"], env=os.environ | planted.env, stdout=file, stderr=file
        )
    while driver.poll() is None and not any(
        "now waiting" in log.read_text() for log in out.glob("cells/*/rank0.log")
    ):
        time.sleep(0.1)
    driver.kill()
    assert driver.wait() == -signal.SIGKILL, terminal.read_text()
    assert planted.found(out, terminal.read_text()) == []
    first = multirun.result(backend="talks")
    kept = json.loads((out / "cells" / first["id"] / "result.json").read_text())
    assert (kept["seconds"], kept["run_id"] != first["run_id"]) == (first["seconds"], True)


def test_the_rerun_command_works_and_so_does_its_dumped_job(planted, multirun, run_matrix):
    first = multirun.result(backend="talks")
    again = run_matrix(*shlex.split(first["rerun"])[3:], "dump=true", env=planted.env)
    assert (again.result()["id"], again.result()["checks"]) == (first["id"], first["checks"])
    assert planted.found(again.out, again.stdout + again.stderr) == []
    spec = again.out / "cells" / first["id"] / "work" / "ranks.json"
    assert not Path(json.loads(spec.read_text())["folder"]).is_relative_to(again.out)
    command = [sys.executable, "-m", "runners.worker", spec]
    done = subprocess.run(command, env=os.environ | planted.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert S["env"] in done.stdout
