import shutil

import pytest

from matrix import merge
from matrix.running.earlier_run import read_baseline
from runners.result import CellResult, Status
from tests.conftest import ROOT

STORED = ROOT / "tests" / "stored" / "format1"


@pytest.mark.parametrize(("other", "stands"), [("pass", "pass"), ("fail", "fail"), ("skip", "unjudged")])
def test_an_unjudged_check_gives_way_only_to_a_verdict(tmp_path, other, stands):
    for status in ("unjudged", other):
        (file,) = shutil.copytree(STORED, tmp_path / status).glob("cells/*/result.json")
        result = CellResult.read(file)
        result.but(checks=tuple(check.but(status=Status(status)) for check in result.checks)).write(file)
    for order in (("unjudged", other), (other, "unjudged")):
        merge.main([*(str(tmp_path / name) for name in order), "--out", str(tmp_path / "all")])
        assert {row.status for row in read_baseline(tmp_path / "all").rows} == {stands}
