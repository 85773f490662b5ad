import os
import sys

import pytest

from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from runners.declared.commands import fill
from runners.errors import UsageError


@pytest.fixture
def load(write, tmp_path):
    def load_text(text):
        write("backend/ours.yaml", text)
        return load_backend(Catalog([tmp_path]), "ours")

    return load_text


def test_an_unquoted_no_is_false_in_options_alone(load):
    backend = load("options: {a: no, b: {c: [On, OFF]}, d: 'no', on: yes}\nenv: {USE_HUB_KERNELS: NO}")
    assert backend.options == {"a": False, "b": {"c": [True, False]}, "d": "no", "on": True}
    assert backend.env == {"USE_HUB_KERNELS": "NO"}


@pytest.mark.parametrize("typed", ["no_such_folder", f".{os.pathsep}no_such_folder", __file__, ""])
def test_a_python_path_that_names_no_folder_is_refused(load, typed):
    with pytest.raises(UsageError, match=r"env\.PYTHONPATH names .* not a folder"):
        load(f"env: {{PYTHONPATH: '{typed}'}}")


def test_a_python_path_is_found_beside_the_file(load, write):
    folder = write("backend/site/module.py", "").parent
    assert load("env: {PYTHONPATH: site}").env == {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("script: -m train --data ${HOME}/data", r"no shell fills in \$\{HOME\}. Write \$\{oc.env:HOME\}"),
        ("script: -m train --port {port}", "Unknown placeholder 'port'"),
        ("script: -m train\npatches: {after_build: a.b}", "`patches.after_build` has no effect beside"),
        ("serve: server {port}\npatches: {before_build: a.b}", "`patches.before_build` has no effect on a"),
        ("url: http://127.0.0.1:1\npip: vllm==1", "cannot change a server that is running"),
    ],
)
def test_what_a_kind_of_backend_cannot_follow_is_refused(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


def test_each_key_looks_for_its_path_in_its_own_order(load, write, tmp_path, monkeypatch):
    for folder in ("", "work/"):
        write(f"{folder}train.py", "")
        write(f"{folder}options.json", f'{{"from": "{folder}"}}')
    monkeypatch.chdir(tmp_path / "work")
    assert load("script: train.py").script.program == str(tmp_path / "train.py")
    assert load("options_file: options.json").options_file.content == {"from": "work/"}


def test_an_optional_interpreter_is_used_once_it_exists(load, write):
    text = "python_if_present: ../env/python"
    assert load(text).python is None
    (python := write("env/python", "")).chmod(0o755)
    assert load(text).python == python
    assert str(load(f"{text}\npython: {sys.executable}").python) == sys.executable


def test_a_server_class_of_ones_own_may_use_the_placeholders_of_llama_cpp(load):
    command = "serve: server {port} {gguf}"
    assert load(f"_target_: ours.Server\n{command}").serve.words[-1] == "{gguf}"
    with pytest.raises(UsageError, match="Unknown placeholder 'gguf'"):
        load(command)
    with pytest.raises(UsageError, match="Unknown placeholder 'gguf'"):
        fill(["{gguf}"], {"port": 1})
