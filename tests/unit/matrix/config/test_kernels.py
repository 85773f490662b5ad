import sys
from pathlib import Path

import pytest

from matrix.config.backend import kernels
from runners.cell import Backend
from runners.execute.runner import Runner
from runners.launch.environment import job_environment

LIGER = Backend(name="b", target="b", packages=("Liger_Kernel>=0.8",))


@pytest.fixture
def built(monkeypatch, write):
    python = write("bin/python", "")
    python.chmod(0o755)
    monkeypatch.setattr(kernels, "BUILT_PYTHON", python)
    monkeypatch.setattr(kernels, "_is_installed", lambda _package: False)
    return python


def test_the_built_environment_serves_only_a_backend_that_names_kernels(built):
    assert kernels.with_kernels(LIGER).python == built
    plain = LIGER.but(packages=("peft",))
    assert kernels.with_kernels(plain) == plain
    assert kernels.with_kernels(plain, ["mamba-ssm"]).packages == ("peft", "mamba-ssm", "triton")


def test_the_users_own_installation_comes_first(built, monkeypatch):
    assert kernels.with_kernels(LIGER.but(python=Path(sys.executable))).python == Path(sys.executable)
    monkeypatch.setattr(kernels, "_is_installed", lambda _package: True)
    assert kernels.with_kernels(LIGER).python is None


def test_a_machine_without_the_kernels_skips_and_names_the_package(built, plan_cell):
    built.unlink()
    cell = plan_cell("backend=hf")
    cell = cell.but(backend=kernels.with_kernels(cell.backend, ["mamba-ssm"]))
    on_a_cpu = type("OnACpu", (), {"device": "cpu"})()
    assert Runner._why_absent(on_a_cpu, cell, {}) == "mamba-ssm is not installed; `make kernels` installs it"


def test_only_a_backend_on_a_cpu_interprets_and_it_sees_only_the_packages_that_it_names():
    backend = LIGER.but(packages=("flash-linear-attention",))
    on_cpu, in_truth = job_environment("cpu", backend), job_environment("cpu", None)
    assert on_cpu["TRITON_INTERPRET"] == "1"
    assert "TRITON_INTERPRET" not in {**in_truth, **job_environment("cuda", backend)}
    assert {"fla", "mamba_ssm"} & set(on_cpu["MATRIX_HIDDEN_PACKAGES"].split()) == {"mamba_ssm"}
    assert {"fla", "mamba_ssm"} <= set(in_truth["MATRIX_HIDDEN_PACKAGES"].split())
