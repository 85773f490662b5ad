"""A pytest suite for a backend of your own. Subclass it in a test file:

class TestOurs(BackendConformance):
    backend, config_dir, layouts = "ours", "my_conf", ("single", "tp2")
"""

from collections.abc import Sequence
from pathlib import Path

import pandas
import pytest
import yaml

import matrix


class BackendConformance:
    backend: str
    config_dir: str | Path | None = None
    model = "qwen2"
    layouts: Sequence[str] = ("single",)
    dtypes: Sequence[str] = ("fp32", "bf16")
    inputs: Sequence[str] = ("padded", "packed")  # tested in addition to `random`
    # These checks must be measured in every cell. No other check may fail or be `unjudged`.
    checks: Sequence[str] = ("logits",)

    @pytest.fixture(scope="class")
    @classmethod
    def rows(cls, tmp_path_factory: pytest.TempPathFactory) -> pandas.DataFrame:
        others = [{"input": name, "dtype": cls.dtypes[0], "layout": cls.layouts[-1]} for name in cls.inputs]
        folder = tmp_path_factory.mktemp("conformance")
        (folder / "sweep").mkdir()
        sweep = {"layouts": list(cls.layouts), "dtypes": list(cls.dtypes), "include": others}
        (folder / "sweep" / "conformance.yaml").write_text(yaml.safe_dump(sweep))
        folders = [f"--config-dir={path}" for path in (cls.config_dir, folder) if path]
        cell = f"backend={cls.backend}", f"model={cls.model}", f"out={folder / 'out'}"
        return matrix.run([*folders, "+sweep=conformance", *cell])

    def test_nothing_crashes(self, rows: pandas.DataFrame) -> None:
        _require_none(rows[rows.status.isin(["error", "timeout", "missing"])])

    def test_each_layout_and_dtype_matches(self, rows: pandas.DataFrame) -> None:
        _require_none(rows[(rows.input == "random") & rows.status.isin(["fail", "xpass"])])

    def test_padding_and_packing_match(self, rows: pandas.DataFrame) -> None:
        _require_none(rows[(rows.input != "random") & rows.status.isin(["fail", "xpass"])])

    def test_the_promised_checks_are_measured_in_every_cell(self, rows: pandas.DataFrame) -> None:
        assert set(self.checks) <= set(rows.check), f"checks are among {', '.join(rows.check.unique())}"
        is_left_out = rows.check.isin(self.checks) & rows.status.isin(["skip", "unsupported"])
        _require_none(rows[is_left_out | (rows.status == "unjudged")])

    def test_it_really_computes_in_16_bits(self, rows: pandas.DataFrame) -> None:
        """A backend that ignores the dtype is too exact, and its 16-bit cells would prove nothing."""
        logits = rows[(rows.check == "logits") & (rows.dtype != "fp32")]
        _require_none(logits[(logits.ratio < 0.1) | logits.reason.str.contains("computes in", na=False)])


def _require_none(rows: pandas.DataFrame) -> None:
    if not rows.empty:
        shown = rows[["cell", "check", "status", "ratio", "where", "reason"]]
        pytest.fail(shown.to_string(index=False), pytrace=False)
