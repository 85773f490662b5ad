import pandas
import pytest

from matrix.calibrate import find_shortfall


@pytest.mark.parametrize(
    ("num_fp32", "num_half", "said"), [(2, 2, "in 4 cells"), (0, 100, "in 0 fp32 cells"), (24, 76, None)]
)
def test_it_takes_enough_cells_of_each_precision_to_calibrate(num_fp32, num_half, said):
    precisions = ["fp32"] * num_fp32 + ["half"] * num_half
    ratios = pandas.DataFrame({"cell": range(len(precisions)), "precision": precisions, "check": "step"})
    shortfall = find_shortfall(ratios)
    assert said in shortfall if said else shortfall is None
