"""Each planted fault fails its own check first, at its place and with its cause, in fp32 and in bf16."""

import fnmatch
import re

import pytest
import yaml

from proofs.catalog import FAULTS
from proofs.faults import CONF, DTYPES, quick_cell_of
from tests.conftest import ROOT

pytestmark = pytest.mark.evidence

# In bf16 these are within the rounding of their own check.
MISSED_IN_BF16 = {"erf_gelu", "padded_vocabulary", "stale_gradients", "no_balancing"}
# Words of the reason, by check, unless the fault has words of its own below.
USUAL_CAUSES = {
    "weights": "differs from the source",
    "layers": "times the floor",
    "logits": "times the floor",
    "loss": "times the floor",
    "grads": "its gradient",
}
CAUSES = {
    "leaky_packing": "packed documents attend to each other",
    "mean_of_means": "the mean of microbatch means",
    "shard_counts": "the loss of step1 is",
    "stale_gradients": "as when zero_grad is missing",
    "no_masters": "keeps no fp32 master",
    "stale_masters": "its master is stale",
    "restarted_schedule": "update of step",
    "unsplit": "runs the whole model, though tp2 splits it",
    "computes_in_fp32": "computes in float32",
    "stale_export": "the export returns the weight from before training",
    "no_groups": "more than 2 groups of experts",
}
CASES = {f"{fault.backend}-{dtype}": (fault, dtype) for fault in FAULTS for dtype in DTYPES}


def exists(fault, dtype):
    return dtype == "bf16" or not fault.only_in_16_bits


def is_named(fault, dtype):
    return exists(fault, dtype) and not (dtype == "bf16" and fault.backend in MISSED_IN_BF16)


@pytest.fixture(scope="module")
def run(run_matrix, tmp_path_factory):
    """No cell has a check after its fault's own, since none of those can change which fails first."""
    folder = tmp_path_factory.mktemp("conf")
    cells = [quick_cell_of(fault) | {"dtype": list(DTYPES)} for fault in FAULTS]
    cells.sort(key=lambda cell: cell["input"] != "long")  # the slowest starts first
    (folder / "sweep").mkdir()
    (folder / "sweep" / "planted.yaml").write_text(yaml.safe_dump({"include": cells}))
    return run_matrix("--config-dir", CONF, "--config-dir", folder, "+sweep=planted", "timeout=900")


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if is_named(*case)])
def test_a_fault_is_named_with_its_place_and_cause(run, case):
    fault, dtype = CASES[case]
    failed = run.select(backend=fault.backend, dtype=dtype, status="fail")
    assert [row["check"] for row in failed] == [fault.check], run.select(backend=fault.backend, dtype=dtype)
    assert fnmatch.fnmatchcase(failed[0]["where"], fault.where)
    assert (CAUSES.get(fault.backend) or USUAL_CAUSES[fault.check]) in failed[0]["reason"]


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if not is_named(*case)])
def test_the_other_cells_pass_as_the_table_says(run, case):
    fault, dtype = CASES[case]
    assert run.row(fault.check, backend=fault.backend, dtype=dtype)["status"] == "pass"
    assert not run.select(backend=fault.backend, dtype=dtype, status="fail")


@pytest.mark.parametrize(("dtype", "counts"), [("fp32", (33, 33)), ("bf16", (34, 38))])
def test_the_counts_are_those_of_the_docs(dtype, counts):
    assert tuple(sum(rule(fault, dtype) for fault in FAULTS) for rule in (is_named, exists)) == counts
    assert re.search(
        rf"{dtype}\s+finds\s+(the\s+)?{counts[0]}\b", (ROOT / "docs" / "evidence.md").read_text()
    )
