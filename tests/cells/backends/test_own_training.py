"""A file that describes someone's training is not green past what that training would meet."""

import json

import pytest
import yaml

from runners.backends.megatron.flags.read import read_flags
from tests.support.engine_versions import HAS_OLD_MEGATRON

SIZES = "--num-layers 28 --hidden-size 3584 --num-attention-heads 28"
QWEN2 = f"""{SIZES} --group-query-attention --normalization RMSNorm --norm-epsilon 1e-6 --swiglu
    --position-embedding-type rope --disable-bias-linear --add-qkv-bias
    --untie-embeddings-and-output-weights"""
FORWARD, TRAINING = {"layers", "logits"}, {"loss", "grads", "step", "reload"}
LTD = {"data_routing": {"enabled": True, "random_ltd": {"enabled": True}}}


@pytest.fixture
def plan(plan_cell, write, tmp_path):
    def plan_file(text, *arguments, **fields):
        extends = "megatron" if isinstance(text, str) else "deepspeed"
        write("theirs", text if isinstance(text, str) else json.dumps(text))
        write("backend/ours.yaml", json.dumps({"extends": extends, "options_file": "theirs", **fields}))
        return plan_cell("--config-dir", str(tmp_path), "backend=ours", *arguments)

    return plan_file


@pytest.mark.parametrize(
    ("text", "unjudged"),
    [
        ("--fp8-format hybrid --fp8-margin 1", FORWARD | TRAINING),
        ("--fp4-format e2m1", FORWARD | TRAINING),
        ("--qk-l2-norm", FORWARD | TRAINING),
        ("--use-megatron-fsdp", TRAINING),
        ({"compile": {"deepcompile": True}}, FORWARD | TRAINING),
        ({"data_efficiency": {"enabled": True, **LTD}}, TRAINING),
        ({"data_efficiency": {"enabled": False, **LTD}, "compile": {"deepcompile": False}}, set()),
        ("--fp8-margin 1 --tp-comm-overlap --overlap-p2p-communication --use-flash-attn", set()),
    ],
)
def test_an_option_that_the_cell_cannot_run_is_unjudged(plan, text, unjudged):
    cell = plan(text)
    assert set(cell.unjudged) == unjudged
    for reason in list(cell.unjudged.values())[:1]:
        assert not plan(text, **yaml.safe_load(reason[reason.index("options: ") :])).unjudged


def test_transformer_engines_layers_take_fp8(plan):
    assert not plan("--fp8-format hybrid", extends="megatron_te").unjudged


def test_a_flag_that_a_whole_command_lacks_is_held_against_the_model(plan):
    def objections(text):
        return plan(text).backend.options_file.reading.objections

    assert "Megatron-LM would take rotary_base=10000" in objections(QWEN2)["rotary_base"]
    assert not objections(f"{QWEN2} --rotary-base 1000000")
    assert not objections(f"{SIZES} --use-checkpoint-args")


@pytest.mark.parametrize(("model", "is_refused"), [("qwen2", True), ("mixtral", False)])
def test_a_dense_miniature_does_not_stand_in_for_experts(plan, model, is_refused):
    assert bool(plan("--num-experts 64", f"model={model}").backend.options_file.reading.refusal) == is_refused


def test_a_named_check_that_a_class_lacks_is_unjudged(plan_cell):
    assert "grads" in plan_cell("backend=paddle", "model=llama").unsupported
    assert set(plan_cell("backend=paddle", "model=llama", "checks=[logits,grads]").unjudged) == {"grads"}
    assert not plan_cell("backend=llama_cpp", "checks=[decode,grads]").unjudged


@pytest.fixture(scope="module")
def run(run_matrix, backend_folder):
    workaround = {"after_build": ["runners.backends.deepspeed.workarounds.rebuild_mask_under_ulysses"]}
    folder = backend_folder(
        {
            "ours": {"extends": "deepspeed"},
            "mended": {"extends": "deepspeed", "patches": workaround},
            "fp8": {"options_file": "fp8.sh"},
            "uninitialised": {"options_file": "uninitialised.sh"},
        }
    )
    (folder / "fp8.sh").write_text("--fp8-format hybrid --use-megatron-fsdp --qk-l2-norm")
    (folder / "uninitialised.sh").write_text("--no-initialization")
    cells = (
        "{backend:[ours,mended],layout:cp2,input:packed,checks:[logits]}",
        "{backend:ours,layout:cp2,model:[qwen2,mistral],checks:[logits]}",
        "{backend:fp8,checks:[weights,logits]}",
        "{backend:uninitialised,layout:tp2,checks:[step]}",
    )
    return run_matrix("--config-dir", folder, f"sweep.include=[{','.join(cells)}]", "steps=1")


@pytest.mark.parametrize("cell", [{"input": "packed"}, {"model": "mistral"}])
def test_a_file_that_needs_a_mask_under_ulysses_meets_its_fault(run, cell):
    row = run.row("logits", backend="ours", **cell)
    assert row["status"] == "fail"
    assert "accept_faults: [ulysses_mask]" in row["reason"]


def test_the_workaround_passes_and_so_does_a_file_that_needs_no_mask(run):
    assert run.statuses(backend="mended") == {"logits": "pass"}
    assert run.statuses(backend="ours", model="qwen2", input="random") == {"logits": "pass"}


def test_the_checks_that_such_an_option_does_not_reach_still_run(run):
    assert run.statuses(backend="fp8") == {"weights": "pass", "logits": "unjudged"}


@pytest.mark.skipif(not HAS_OLD_MEGATRON, reason="the fault is confirmed only there")
def test_skipping_the_initialisation_spoils_the_norm_under_tp(run):
    row = run.row("step", backend="uninitialised")
    assert row["status"] == "fail"
    assert "norm" in row["reason"]


@pytest.mark.parametrize(
    ("model", "flag", "is_refused"),
    [
        ("mixtral", "--moe-layer-freq 2", True),
        ("mixtral", "--moe-layer-freq 1", False),
        ("qwen2", "--moe-layer-freq 2", False),  # it has no experts
        ("mixtral", "--moe-router-num-groups 2", True),
        ("mistral", "--window-attn-skip-freq 2", True),
    ],
)
def test_a_flag_that_rearranges_a_full_size_models_part_is_refused(plan, model, flag, is_refused):
    cell = plan(flag, f"model={model}")
    whole = cell.but(model=cell.model.but(miniature=False))
    name, value = flag.split()
    file = cell.backend.options_file.but(content={name: int(value)})  # planning drops the content
    assert bool(read_flags(whole, file).refusal) == is_refused
