"""A name that an earlier release had is refused with the name that replaces it."""

import pytest

from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from runners.backends.protocol import Setup
from runners.backends.rank import inspect_class
from runners.base.import_path import resolve
from runners.declared.backend import Backend
from runners.errors import UsageError
from runners.jobs.specs import InspectJob


def test_the_key_way_round(write):
    fault = "{reason: r, checks: step, max_error: 1, way_round: {loss_scale: 2}}"
    folder = write("backend/ours.yaml", f"known_faults: [{fault}]").parents[1]
    with pytest.raises(UsageError, match="Did you mean 'workaround'"):
        load_backend(Catalog([folder]), "ours")


def test_the_module_way_round():
    with pytest.raises(UsageError, match=r"Write runners\.backends\.hf\.workarounds"):
        resolve("runners.backends.hf.way_round.divide_expert_gradients_once")


def test_the_class_way_round(write, tmp_path, monkeypatch):
    write("with_old_import.py", "from runners.cell import WayRound")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=r"Write runners\.cell\.Workaround"):
        resolve("with_old_import.patch")


def test_the_remarks_of_a_setup():
    with pytest.raises(UsageError, match=r"setup\.notes"):
        object.__new__(Setup).remarks.note("text")


def test_a_class_with_rules(write, tmp_path, monkeypatch):
    write("with_rules.py", "class Engine:\n    rules = 'megatron'\n    def forward(self): ...")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match="Set `spec`"):
        inspect_class.run(
            InspectJob(folder=tmp_path, backend=Backend(name="ours", target="with_rules.Engine"))
        )
