import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from runners.cell import Backend
from runners.execute.sites import reference_site
from runners.launch.environment import HIDDEN_FROM_THE_TRUTH, job_environment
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


def test_no_library_uses_tf32_unless_the_backend_asks():
    def overrides(backend):
        variables = job_environment("cuda", backend)
        return variables.get("NVIDIA_TF32_OVERRIDE"), variables.get("TRITON_F32_DEFAULT")

    assert overrides(None) == overrides(Backend(name="b", target="b")) == ("0", "ieee")
    assert overrides(Backend(name="b", target="b", env={TF32: "1"})) == (None, None)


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


def test_every_package_that_transformers_takes_kernels_from_is_hidden_from_the_truth():
    models = Path(find_spec("transformers").origin).parent / "models"
    source = "".join(path.read_text() for path in models.glob("*/modeling_*.py"))
    packages = set(re.findall(r'from_hub_with_fallback\(\s*"\w+",\s*"(\w+)"', source))
    assert packages and packages <= set(HIDDEN_FROM_THE_TRUTH.split())


def test_a_job_finds_the_programs_of_its_own_environment(write, monkeypatch):
    theirs, chosen = write("other/bin/ninja", ""), write("chosen/ninja", "")
    for program in (theirs, chosen):
        program.chmod(0o755)
    monkeypatch.setenv("PATH", os.defpath)

    def ninja(**keys):
        return shutil.which(
            "ninja", path=job_environment("cuda", Backend(name="b", target="b", **keys))["PATH"]
        )

    assert ninja() == str(Path(sys.executable).with_name("ninja"))
    assert ninja(python=theirs.with_name("python")) == str(theirs)
    assert ninja(env={"PATH": str(chosen.parent)}) == str(chosen)
