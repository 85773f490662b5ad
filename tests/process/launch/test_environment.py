import os
import subprocess
import sys

import pytest

from runners.cell import Backend
from runners.execute.sites import reference_site
from runners.launch.environment import job_environment
from runners.launch.site import Site

TF32 = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"


def test_the_floor_takes_the_backends_tf32_and_no_other_variable(plan_cell):
    cell = plan_cell("backend=hf")
    assert job_environment("cuda", cell.backend)[TF32] == job_environment("cuda", None)[TF32] == "0"
    asking = cell.but(backend=cell.backend.but(env={TF32: "1", "PYTHONPATH": "elsewhere"}))
    assert reference_site(asking, Site("cuda")).env == {TF32: "1"}


@pytest.mark.parametrize("package", ["fla", "causal_conv1d", "mamba_ssm"])
def test_an_installed_kernel_is_there_only_for_a_backend_on_a_gpu(package, write):
    folder = write(f"{package}.py", "").parent
    program = f"from runners.launch.environment import hide_packages; hide_packages(); import {package}"

    def import_kernel(device, backend):
        path = os.pathsep.join([str(folder), *sys.path])
        variables = os.environ | job_environment(device, backend) | {"PYTHONPATH": path}
        return subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)

    backend = Backend(name="b", target="b")
    assert import_kernel("cuda", backend).returncode == 0
    assert f"import of {package} halted" in import_kernel("cuda", None).stderr
    assert f"import of {package} halted" in import_kernel("cpu", backend).stderr
