"""Someone else's Megatron checkpoint, saved on one rank and loaded under another layout."""

import pytest

from matrix.planning.checkpoint_folder import locate_checkpoint
from runners.errors import UsageError


@pytest.fixture(scope="module")
def saved(run_planted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run = run_planted(["backend=saves"], "checks=[weights]", env={"SAVE_TO": str(folder)})
    assert (folder / "corrupted").exists(), run.stdout
    return folder


@pytest.fixture(scope="module")
def run(run_matrix, saved, tmp_path_factory):
    backends = tmp_path_factory.mktemp("conf") / "backend"
    backends.mkdir()
    names = [folder.name for folder in saved.iterdir() if folder.name != "whole"]
    for name in names:
        (backends / f"{name}.yaml").write_text(f"checkpoint: {saved / name}")
    return run_matrix(
        *("--config-dir", backends.parent, "--config-dir", "examples/conf"),
        f"sweep.include=[{{backend:[{','.join(names)}]}},{{backend:converted,layout:tp2_pp2}}]",
        "checks=[weights,layers,logits]",
        env={"CONVERTED": str(saved / "whole")},
    )


def test_a_right_checkpoint_passes_under_another_layout(run):
    assert set(run.statuses(backend="converted").values()) == {"pass"}, run.stdout
    assert run.result(backend="converted")["notes"] == []


def test_without_a_config_the_report_says_so(run):
    assert set(run.statuses(backend="bare").values()) == {"pass"}
    assert "its config was not verified" in (run.out / "parity.md").read_text()


@pytest.mark.parametrize(
    ("backend", "check", "where"),
    [
        ("corrupted", "weights", "model.layers.2.mlp.down_proj.weight"),
        ("incomplete", "weights", "decoder.layers.self_attention.linear_qkv.bias"),
        ("wrong_base", "weights", "config.rotary_base"),
        ("wrong_base", "layers", "model.layers.0.self_attn"),  # the saved config is the one that ran
        ("bridge_epsilon", "weights", "config.layernorm_epsilon"),
    ],
)
def test_a_wrong_checkpoint_fails_and_says_where(run, backend, check, where):
    row = run.row(check, backend=backend)
    assert (row["status"], row["where"]) == ("fail", where)


@pytest.mark.parametrize("backend", ["code_in_args", "code_in_metadata"])
def test_a_pickle_runs_no_code(run, saved, backend):
    row = run.row("weights", backend=backend)
    assert row["status"] == "error"
    assert "os.makedirs" in row["reason"]
    assert "trust_pickles=true" in row["reason"]
    assert not (saved / "ran").exists()


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("config.json", "{}", "Hugging Face"),
        ("iter_0000001/mp_rank_00/model_optim_rng.pt", "", "legacy torch format"),
        ("iter_0000001/metadata.json", '{"sharded_backend": "zarr"}', "zarr"),
        ("global_step5/mp_rank_00_model_states.pt", "", "DeepSpeed"),
        ("latest_checkpointed_iteration.txt", "12", "iter_0000012, which is not there"),
    ],
)
def test_other_formats_are_refused_by_name(write, tmp_path, file, content, name):
    write(file, content)
    with pytest.raises(UsageError, match=name):
        locate_checkpoint(tmp_path)
