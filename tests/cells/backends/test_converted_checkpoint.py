"""Someone else's Megatron checkpoint, saved on one rank and loaded under another layout."""

import os
from unittest import mock

import pytest

from matrix.planning.cell.checkpoint_folder import locate_checkpoint
from runners.errors import UsageError
from tests.support.engine_versions import HAS_OLD_MEGATRON


@pytest.fixture(scope="module")
def saved(run_planted, backend_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    # A patch sets the variable, since another `env` would cost another parent.
    conf = backend_folder({"saves": {"patches": {"after_build": ["place.set", "checkpoints.save_variants"]}}})
    (conf / "place.py").write_text(f"import os\ndef set(model): os.environ['SAVE_TO'] = {str(folder)!r}")
    cells = ["backend=saves", "backend=saves model=mixtral"]
    run = run_planted(cells, "--config-dir", conf, "checks=[weights]")
    assert (folder / "corrupted").exists(), run.stdout
    return folder


@pytest.fixture(scope="module")
def run(run_matrix, saved, tmp_path_factory):
    backends = tmp_path_factory.mktemp("conf") / "backend"
    backends.mkdir()
    folders = {folder.name: folder for folder in saved.iterdir()} | {"nemo": saved / "nemo" / "weights"}
    for name, folder in folders.items():
        (backends / f"{name}.yaml").write_text(f"checkpoint: {folder}")
    cells = [
        f"{{backend:[{','.join(sorted(folders.keys() - {'whole', 'te_experts'}))}]}}",
        "{backend:converted,layout:tp2_pp2}",
        "{backend:te_experts,model:mixtral}",
    ]
    with mock.patch.dict(os.environ, CONVERTED=str(saved / "whole")):
        return run_matrix(
            *("--config-dir", backends.parent, "--config-dir", "examples/conf"),
            f"sweep.include=[{','.join(cells)}]",
            "checks=[weights,layers,logits]",
        )


def test_a_right_checkpoint_passes_under_another_layout(run):
    assert set(run.statuses(backend="converted").values()) == {"pass"}, run.stdout
    assert run.result(backend="converted")["notes"] == []


@pytest.mark.parametrize("backend", ["nemo", "te_experts"])
def test_other_names_for_the_same_tensors_pass(run, backend):
    assert set(run.statuses(backend=backend).values()) == {"pass"}, run.stdout


def test_a_whole_right_config_from_nemo_is_verified(run):
    assert run.result(backend="nemo")["notes"] == []


@pytest.mark.parametrize(
    ("backend", "text"),
    [
        ("unreadable", "No model setting could be read from the run_config.yaml"),
        ("value_head", "also holds value_head.weight: not loaded"),
        ("clamped", "sets house_scale=2, unknown to matrix"),
        ("not_buildable", "the HF model's attn_logit_softcapping, layernorm_zero_centered_gamma, not"),
    ],
)
def test_what_was_not_verified_or_not_applied_is_said(run, backend, text):
    assert any(text in note for note in run.result(backend=backend)["notes"])


def test_a_saved_field_that_matrix_does_not_know_is_unjudged(run):
    assert run.statuses(backend="unknown_field") == {
        "weights": "unjudged",
        "layers": "pass",
        "logits": "pass",
    }
    assert "house_scale=2" in run.row("weights", backend="unknown_field")["reason"]


def test_without_a_config_the_report_says_so(run):
    assert set(run.statuses(backend="bare").values()) == {"pass"}
    assert "its config was not verified" in (run.out / "parity.md").read_text()


@pytest.mark.parametrize(
    ("backend", "check", "where"),
    [
        ("corrupted", "weights", "model.layers.2.mlp.down_proj.weight"),
        ("incomplete", "weights", "decoder.layers.self_attention.linear_qkv.bias"),
        ("adapter", "weights", "decoder.layers.mlp.linear_fc1.adapter.linear_in.weight"),
        ("wrong_base", "weights", "config.rotary_base"),
        ("wrong_base", "layers", "model.layers.0.self_attn"),  # the saved config is the one that ran
        ("bridge_epsilon", "weights", "config.layernorm_epsilon"),
        ("nested_epsilon", "weights", "config.layernorm_epsilon"),
        ("offset", "weights", "config.glu_linear_offset"),
        ("offset", "layers", "model.layers.0.mlp"),
        ("clamped", "weights", "config.activation_func_clamp_value"),
        ("not_buildable", "weights", "config.attn_logit_softcapping"),
    ],
)
def test_a_wrong_checkpoint_fails_and_says_where(run, backend, check, where):
    row = run.row(check, backend=backend)
    assert (row["status"], row["where"]) == ("fail", where)


def test_a_saved_clamp_runs_where_megatron_takes_it(run):
    if HAS_OLD_MEGATRON:
        row = run.row("layers", backend="clamped")
        assert (row["status"], row["where"]) == ("fail", "model.layers.0.mlp")
    else:  # which refuses a clamp on a dense model's SwiGLU
        notes = " ".join(run.result(backend="clamped")["notes"])
        assert "ran with the HF model's activation_func_clamp_value" in notes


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
