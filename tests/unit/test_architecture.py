"""The rules of docs/architecture.md that an import contract cannot express."""

import ast
import re
from pathlib import Path

import pytest

from runners.cell import ALL_CHECKS, Cell
from runners.declared.runs import AGAINST, RELOAD
from runners.execute.flow import ENGINE_STAGES
from runners.jobs.reference import ReferenceSpec
from runners.jobs.specs import ReferenceJob

ROOT = Path(__file__).parents[2]


def words_in(path):
    """Every name, attribute and whole string in a file's code."""
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name", ast.Constant: "value"}
    nodes = ast.walk(ast.parse(path.read_text()))
    return {getattr(node, fields[type(node)]) for node in nodes if type(node) in fields}


def files_that_use(words, folder, but):
    files = [path for path in (ROOT / folder).rglob("*.py") if but not in path.parts]
    assert files
    return {path.name for path in files if words_in(path) & words}


def test_only_a_retry_knows_a_check():
    # `weights` and `reload` are also fields of a job, so those count only as strings.
    names = {*ALL_CHECKS, "IDENTICAL"} - {"weights", "reload", "layers", "logits", "decode"}
    assert not files_that_use(names, "runners/execute", but="retries")
    quoted = re.compile(rf"""check\w*\W+["']({"|".join(ALL_CHECKS)})["']""")
    sources = [path for path in (ROOT / "runners/execute").rglob("*.py") if "retries" not in path.parts]
    assert not [path.name for path in sources if quoted.search(path.read_text())]


def test_the_judge_opens_a_runs_files_only_through_its_trace():
    paths = {"phase_file", "trace_file", "work_file", "rollout_file", "report_file", "has_ended"}
    assert not files_that_use(paths, "runners/judge", but="reference")
    opening = {
        path.name for path in (ROOT / "runners/judge").rglob("*.py") if "Recording.open" in path.read_text()
    }
    assert opening == {"tensors.py"}  # which opens the reference's own


def test_a_reference_gets_nothing_of_a_cell_but_its_key():
    assert ReferenceJob.model_fields.keys() == {"kind", "folder", "spec", "device", "weights"}
    assert ReferenceJob.model_fields["spec"].annotation is ReferenceSpec


def rules():
    page = (ROOT / "docs/architecture.md").read_text().partition("## Rules")[2]
    return re.findall(r"^\| \*\*(.*?)\*\*.* \| (.*) \|$", page, re.MULTILINE)


@pytest.mark.parametrize(("rule", "guard"), rules(), ids=[rule for rule, _ in rules()])
def test_each_rule_names_a_contract_or_a_test_that_exists(rule, guard):
    contracts, tests = re.findall(r'"(.*?)"', guard), re.findall(r"\]\(\.\./(tests/.*?)\)", guard)
    assert contracts or tests
    assert all(f'name = "{name}' in (ROOT / "pyproject.toml").read_text() for name in contracts)
    assert all((ROOT / path).exists() for path in tests)


def test_identical_gets_each_run_of_the_other_checks_even_if_those_are_decided():
    def stages(*checks):
        cell = Cell.model_construct(checks=checks)
        return {stage.run for stage in ENGINE_STAGES if stage.serves("identical", cell)}

    assert stages("reload", "identical") == {None, RELOAD, AGAINST}
    assert stages("logits", "identical") == {None, AGAINST}
