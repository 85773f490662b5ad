import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from runners.cell import Backend
from runners.launch.environment import HIDDEN_FROM_THE_TRUTH, job_environment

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


def test_no_library_uses_tf32_unless_the_backend_asks():
    def overrides(backend):
        variables = job_environment("cuda", backend)
        return variables.get("NVIDIA_TF32_OVERRIDE"), variables.get("TRITON_F32_DEFAULT")

    assert overrides(None) == overrides(Backend(name="b", target="b")) == ("0", "ieee")
    assert overrides(Backend(name="b", target="b", env={TF32: "1"})) == (None, None)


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
