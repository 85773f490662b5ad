import pytest

from runners.cell import Backend
from runners.execute.sites import reference_site
from runners.launch.environment import job_environment
from runners.launch.site import Site

TF32 = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"


@pytest.mark.parametrize(
    ("keys", "allowed"),
    [
        ({}, "NO"),
        ({"options": {"attn_implementation": "flash_attention_2"}}, "NO"),
        ({"options": {"model": {"attn_implementation": "kernels-community/flash-attn2"}}}, "YES"),
        ({"env": {"USE_HUB_KERNELS": "YES"}}, "YES"),
    ],
)
def test_kernels_come_from_the_hub_only_where_the_backend_file_asks(keys, allowed):
    assert job_environment("cuda", Backend(name="b", target="b", **keys))["USE_HUB_KERNELS"] == allowed


def test_the_floor_takes_the_backends_tf32_and_no_other_variable(plan_cell):
    cell = plan_cell("backend=hf")
    assert job_environment("cuda", cell.backend)[TF32] == job_environment("cuda", None)[TF32] == "0"
    asking = cell.but(backend=cell.backend.but(env={TF32: "1", "PYTHONPATH": "elsewhere"}))
    assert reference_site(asking, Site("cuda")).env == {TF32: "1"}
