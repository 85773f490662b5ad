"""What the planner refuses for want of a release, or of a kernel."""

import pytest


@pytest.fixture
def plan_beside(run_matrix, write, tmp_path):
    """Plans with a backend whose interpreter lists that release of the package."""

    def plan(package, release, backend, *arguments):
        listing = f"site/{package.replace('-', '_')}-{release}.dist-info/METADATA"
        write(listing, f"Name: {package}\nVersion: {release}\n")
        write("conf/backend/old.yaml", f"extends: {backend}\nenv: {{PYTHONPATH: {tmp_path / 'site'}}}")
        run = run_matrix("--config-dir", tmp_path / "conf", "backend=old", "dry_run=true", *arguments)
        return run.code, run.stdout + run.stderr

    return plan


@pytest.mark.parametrize(("package", "release"), [("transformers", "4.57.6"), ("megatron-core", "0.12.3")])
def test_a_release_that_cannot_work_is_refused_in_one_line(plan_beside, package, release):
    code, said = plan_beside(package, release, "megatron")
    assert (code, said.count("\n")) == (2, 1)
    assert f"needs {package}" in said
    assert f"has {release}" in said


def test_what_an_older_transformers_lacks_names_the_release_that_has_it(plan_beside):
    code, said = plan_beside("transformers", "5.12.1", "hf", "layout=dp2,tp2")
    assert code == 0
    assert "vocabulary needs transformers 5.21 or later, and the backend has 5.12.1" in said
    assert "1 to run, 1 unsupported" in said


def test_an_older_megatron_loses_only_the_reload_that_it_cannot_do(plan_beside):
    _, said = plan_beside("megatron-core", "0.14.0", "megatron", "layout=dp2_zero1")
    assert "step (not reload: a zero1 checkpoint that can be resharded needs megatron-core 0.15" in said


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("model=qwen2 dtype=fp32", "take only bf16 and fp16"),
        ("model=mistral dtype=bf16", "a sliding window only with"),
        ("model=qwen2 dtype=bf16", "1 to run"),
    ],
)
def test_transformer_engines_context_parallelism(run_matrix, cell, said):
    run = run_matrix("backend=megatron_te", "layout=cp2", "dry_run=true", *cell.split())
    assert run.code == 0
    assert said in run.stdout


def test_ulysses_takes_no_latent_attention(run_matrix):
    run = run_matrix("model=deepseek_v2", "backend=deepspeed", "layout=cp2", "dry_run=true")
    assert run.code == 0
    assert "unsupported: Ulysses takes one head size" in run.stdout
