"""What is blanked, and what must stay readable. No engine runs here."""

import json
import shlex

import pytest

import matrix
from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from runners.cell import Backend
from runners.declared.commands import Script
from runners.errors import UsageError
from runners.privacy.private import keyed_digest
from runners.privacy.published.dependencies import are_unchanged, store_dependencies
from runners.privacy.published.logs import copying_logs
from runners.privacy.published.results import shown_config
from runners.privacy.redactor import Redactor, redact_message
from runners.privacy.rows.known import KnownRows, rows_of
from runners.privacy.rows.named_files import NamedFiles
from runners.privacy.secrets.declared import DeclaredValues, as_setting, set_declared
from runners.privacy.secrets.values import backend_values
from runners.provenance.inventory import Inventory
from runners.provenance.reads import Reads, signature

SECRET = "Zq7c1e0b9d44aa0193"
ROW = 'Dr. Müller wrote:\n"the patient in bed nine" needs a second dose'


@pytest.fixture(autouse=True)
def nothing_declared():
    set_declared(DeclaredValues())
    yield
    set_declared(DeclaredValues())


@pytest.mark.parametrize(
    "text",
    [
        "postgres://me:{}@db:5432/runs",
        "https://{}@example.org/repo.git",
        "https://me:a@{}@example.org",
        "https://example.org/a?X-Amz-Signature={}&b=1",
        "train.py --hub_token {} --lr 1",
        "['train.py', '--wandb-api-key', '{}']",
        "Namespace(db_password='{}', lr=1)",
        '{{"client_secret": "{}"}}',
        "Authorization: Bearer {}",
        "logged in with hf_{0}{0}",
    ],
)
def test_a_secret_that_no_config_names_is_known_by_its_form(text):
    blanked = Redactor({}).secrets(text.format(SECRET))
    assert SECRET not in blanked
    assert blanked == Redactor({}).secrets(blanked)


@pytest.mark.parametrize(
    "text",
    [
        "at generated token 1: 14 times the floor",
        "Unknown key 'modle'. KeyError: 'model.layers.0.mlp'",
        "--max_tokens 4096000 --tokenizer Qwen/Qwen2-7B --eos_token <|end_of_turn|> hub_token=None",
        "knob @ git+ssh://git@example.org/knob@0123abc",
        "megatron is disabled at 127.0.0.1",
    ],
)
def test_ordinary_text_stays(text, monkeypatch):
    for name, value in {"ENGINE": "megatron", "MODE": "disabled", "PORT": "4096000"}.items():
        monkeypatch.setenv(name, value)
    assert redact_message(text) == text


@pytest.mark.parametrize("spell", [str, repr, json.dumps, lambda value: value[:14], str.split])
def test_any_variables_value_is_blanked_in_any_spelling(monkeypatch, spell):
    value = f"{SECRET}'\"\\é\nsecond9line"
    monkeypatch.setenv("WEATHER", value)
    blanked = redact_message(f"it said {spell(value)}")
    assert blanked.startswith("it said ")
    assert "Zq7c1e" not in blanked
    assert "second9line" not in blanked


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("--hub_token abc --lr 1e-3", "--hub_token [redacted] --lr 1e-3"),
        ("--password=12345678", "--password=[redacted]"),
        ("--api_key abc=def", "--api_key [redacted]"),
        ("logger.wandb.key=abcd trainer.epochs=3", "logger.wandb.key=[redacted] trainer.epochs=3"),
        ("--badge correcthorsebattery -k Zq7c1e0b9", "--badge [redacted] -k [redacted]"),
        ("--model {model} --output_dir /data/runs/first --bf16 true --optim adamw_torch",) * 2,
    ],
)
def test_a_scripts_arguments_as_they_are_stored(tmp_path, line, shown):
    backend = Backend(
        name="b", target="t", script=Script(program="a.py", arguments=line.split(), folder=tmp_path)
    )
    stored = shown_config(backend.model_dump(mode="json"), Redactor(backend_values(backend)))
    assert stored["script"]["arguments"] == shown.split()


@pytest.mark.parametrize("spell", [str, repr, json.dumps, lambda row: row[19:]])
def test_a_row_is_blanked_in_any_spelling(spell):
    blanked = Redactor({}, [KnownRows([ROW])]).output(f"sample 3 is {spell(ROW)}; loss 2.5")
    assert blanked.startswith("sample 3 is ")
    assert blanked.endswith("; loss 2.5")
    assert not [word for word in ("ller", "patient", "nine", "dose") if word in blanked]


@pytest.mark.parametrize("named_in", ["flag", "source", "config"])
def test_a_scripts_own_data_is_found(write, tmp_path, named_in):
    write("data/rows.csv", "id,text\n1,the patient in bed nine\n")
    write("ds.json", json.dumps({"optimizer": {"type": "a long name of a class"}}, indent=1))
    write("run.yaml", "train: data/rows.csv" if named_in == "config" else "")
    program = write("train.py", "open('data/rows.csv')" if named_in == "source" else "")
    arguments = "run.yaml", "--deepspeed={config}/ds.json", "data" if named_in == "flag" else "none"
    backend = Backend(
        name="b", target="t", script=Script(program=str(program), arguments=arguments, folder=tmp_path)
    )
    redactor = Redactor({}, list(map(rows_of, NamedFiles(backend).data)))
    assert (
        redactor.output("the patient in bed nine; a long name of a class")
        == "[redacted]; a long name of a class"
    )


def test_a_short_secret_or_a_number_is_blanked_where_its_name_tells(tmp_path):
    script = Script(program="a.py", arguments=("--password", "481516"), folder=tmp_path)
    redactor = Redactor(
        backend_values(Backend(name="b", target="t", script=script, env={"DB_PASS": "234271"}))
    )
    blanked = redactor.secrets("481516 234271 --api_key q7z token=151643")
    assert blanked == "[redacted] [redacted] --api_key [redacted] token=151643"


def test_half_a_line_waits_for_its_end(tmp_path, write):
    log, copy = write("private/rank0.log", f"first\n{SECRET[:8]}"), tmp_path / "out" / "rank0.log"
    with copying_logs(log.parent, copy.parent, Redactor({SECRET: "[redacted]"})):
        while not (copy.exists() and copy.read_text()):
            pass
        assert copy.read_text() == "first\n"
        with log.open("a") as file:
            file.write(SECRET[8:])
    assert copy.read_text() == "first\n[redacted]"


@pytest.mark.parametrize(
    "word",
    [
        "model=${oc.env:WEATHER}/last",
        "checkpoint=${oc.env:WEATHER}",
        f"pip=a @ https://example.org/a.whl?t={SECRET}",
    ],
)
def test_a_setting_is_shown_in_a_form_that_reads_back(monkeypatch, word):
    monkeypatch.setenv("WEATHER", SECRET)
    settings = compose_requests(parse_command_line([word]))[0].settings
    (value,) = settings.axis.model or settings.pip or [str(settings.checkpoint)]
    assert SECRET in value
    assert SECRET not in as_setting(value)
    again = f"{word.partition('=')[0]}={as_setting(value)}"
    assert compose_requests(parse_command_line([again]))[0].settings == settings


@pytest.mark.parametrize(
    "words", ["backend=${oc.env:WEATHER}", "seed=${oc.env:WEATHER}", "--cfg job model=${oc.env:WEATHER}"]
)
def test_a_refusal_and_the_settings_keep_a_reference(monkeypatch, capsys, words):
    monkeypatch.setenv("WEATHER", SECRET)
    try:
        matrix.run(shlex.split(words))
        said = capsys.readouterr().out
    except UsageError as error:
        said = str(error)
    assert "${oc.env:WEATHER}" in said
    assert SECRET.lower() not in said.lower()


def test_a_digest_differs_with_the_users_key(monkeypatch, tmp_path):
    first = keyed_digest("1234")
    assert first == keyed_digest("1234") != keyed_digest("1235")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert keyed_digest("1234") != first


@pytest.mark.parametrize("change", ["nothing", "file", "variable", "secret"])
def test_stored_dependencies_hide_what_was_read_and_still_see_it_change(write, tmp_path, monkeypatch, change):
    file, stored = write(f"{SECRET}/pin", "1234"), tmp_path / "dependencies.json"
    monkeypatch.setenv("PIN", "1234")
    found = Inventory().record(Reads(files={str(file): signature(str(file))}, users_variables={"PIN"}))
    store_dependencies(found, Redactor({SECRET: ""}), stored)
    assert not [text for text in (SECRET, found.state, signature(str(file))) if text in stored.read_text()]
    if change == "file":
        file.write_text("1235")
    if change == "variable":
        monkeypatch.setenv("PIN", "1235")
    redactor = Redactor({"another one" if change == "secret" else SECRET: ""})
    assert are_unchanged(stored, redactor, Inventory()) == (change == "nothing")
