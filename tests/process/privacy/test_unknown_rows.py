"""Secrets and rows that a log has in another form than the one in which matrix knows them."""

import json

import pytest

from runners.declared.commands import Script
from runners.privacy.redactor import redactor_of

ROW = {"id": 7, "text": "the patient's in bed nine", "turns": ["ok", "he needs a second dose"]}


@pytest.fixture(scope="module")
def cell(plan_cell):
    return plan_cell("backend=hf")


@pytest.fixture
def of_script(cell, tmp_path):
    script = Script(program=str(tmp_path / "train.py"), arguments=(), folder=tmp_path)
    return redactor_of(cell.but(backend=cell.backend.but(script=script)))


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("input_ids: [116, 104, 101, 32, 112, 97]", "input_ids: [[redacted]]"),
        ("tensor([-100, -100,  785, 8720,\n        304, 4845])", "tensor([[redacted]])"),
        ("[ 785 8720  304 4845   11   13]", "[ [redacted]]"),
        (repr(ROW), "{'id': 7, 'text': \"[redacted]\", 'turns': ['ok', '[redacted]']}"),
        (json.dumps(ROW), '{"id": 7, "text": "[redacted]", "turns": ["ok", "[redacted]"]}'),
        ("{'text': '九号床的病人需要第二剂'}", "{'text': '[redacted]'}"),
    ],
)
def test_a_scripts_row_is_known_by_its_form(of_script, printed, shown):
    assert of_script.output(printed) == shown


@pytest.mark.parametrize(
    "text",
    [
        "ranks [0, 2, 4, 6, 8, 10, 12], shape [2, 8, 17, 64], mask [1, 1, 1, 0, 0, 0]",
        "2026-01-02 10:11:12 losses 2.5 2.25 2.125 2.0 1.5 1.25",
        'File "train.py", line 3, in main\n    raise ValueError("it isn\'t what the script can do")',
        "{'loss': '2.5', 'optim': 'adamw_torch'} and then four more words",
    ],
)
def test_the_rest_of_its_log_stays(of_script, text):
    assert of_script.output(text) == text


def test_token_ids_are_blanked_only_where_they_are_the_users(cell):
    ids = "[116, 104, 101, 32, 112, 97]"
    assert redactor_of(cell).output(ids) == ids
    assert redactor_of(cell.but(input=cell.input.but(prompts=("a row",)))).output(ids) == "[[redacted]]"
