"""What the specs make of an `options_file`, and that its options take effect."""

import json

import pytest

from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from matrix.planning.cell.file_options import adopt_options_file
from matrix.planning.cell.training import follow_declarations
from runners.backends.deepspeed.settings.recipe import filled_options
from runners.backends.megatron.settings.fields import layer_pattern
from runners.backends.spec import spec_of
from runners.errors import UsageError
from runners.layout import parse_layout


@pytest.fixture(scope="module")
def qwen2(plan_cell):
    return plan_cell("model=qwen2")


@pytest.fixture
def plan(qwen2, write, tmp_path):
    def plan_file(text, extends="megatron", layout="single", inline=None, miniature=True):
        write("theirs", text if isinstance(text, str) else json.dumps(text))
        write(
            "backend/ours.yaml", json.dumps({"extends": extends, "options_file": "theirs", "options": inline})
        )
        backend = load_backend(Catalog([tmp_path]), "ours")
        cell = qwen2.but(
            backend=backend, layout=parse_layout(layout), model=qwen2.model.but(miniature=miniature)
        )
        spec = spec_of(backend)
        return follow_declarations(adopt_options_file(cell, spec), spec, cell.recipe.but(lr=1e-3))

    return plan_file


def reading(cell):
    return cell.backend.options_file.reading


@pytest.mark.parametrize(
    ("text", "layout", "said"),
    [
        ("--tensor-model-parallel-size 2 --sequence-parallel", "pp2", "Run with layout=tp2_pp2_sp."),
        ("--expert-model-parallel-size 4", "single", "Run with layout=dp4_ep4."),
        ("--num-layers 32 --num-layers-per-virtual-pipeline-stage 4", "pp2", "Run with layout=pp2_vp4."),
        ("--bf16", "single", "--bf16 contradicts dtype=fp32. Run with dtype=bf16."),
        ("--normalization LayerNorm", "single", "--normalization LayerNorm differs from qwen2"),
        ("swiglu: false", "single", "gated_linear_unit=True"),
        ({"zero_optimization": {"stage": 3}}, "dp2_zero2", "Run with layout=dp2_zero3."),
        ({"zero_optimization": {"stage": 2}}, "dp2", "Run with layout=dp2_zero2."),
        ({"fp16": {"enabled": True}}, "single", "Run with dtype=fp16."),
    ],
)
def test_what_contradicts_the_cell_refuses_only_that_cell(plan, text, layout, said):
    assert said in reading(plan(text, "megatron" if isinstance(text, str) else "deepspeed", layout)).refusal


@pytest.mark.parametrize(
    ("text", "extends", "said"),
    [
        ("--lr $LR", "megatron", r"--lr \$LR has a variable"),
        ("--tensor-model-parallel-size $(nproc)", "megatron", "has a variable"),
        ("if [ -f x ]; then A=(--bf16); fi", "megatron", "--bf16 depends on a condition"),
        ("--swiglu 3", "megatron", "takes no value"),
        ("--context-parallel-size 0", "megatron", "takes a whole number"),
        ("--lr-warmup-samples 10", "megatron", "needs --global-batch-size"),
        ("--bf16", "deepspeed", "extend megatron"),
        ("--bf16", "hf", "extend megatron"),
    ],
)
def test_what_is_wrong_for_every_cell_stops_the_run(plan, text, extends, said):
    with pytest.raises(UsageError, match=said):
        plan(text, extends)


def test_flags_become_fields_or_are_set_aside(plan):
    cell = plan(
        "--grad-reduce-in-bf16 --no-rope-fusion --recompute-modules mlp --swiglu --norm-epsilon 1e-6 "
        "--save $OUT --num-layers $N --hidden-dropout 0.1 --sequence-parallel"
    )
    wanted = {"grad_reduce_in_fp32": False, "apply_rope_fusion": False, "recompute_modules": ["mlp"]}
    assert cell.backend.options == wanted
    assert set(reading(cell).set_aside) == {
        "--save",
        "--num-layers",
        "--hidden-dropout",
        "--sequence-parallel",
    }
    assert not reading(cell).refusal
    assert "--rotary-base" in reading(cell).notes[0]
    assert "--swiglu" not in reading(cell).notes[0]


def test_a_loss_that_the_truth_lacks_is_unjudged(plan):
    assert "mtp_detach_heads" in plan("--mtp-num-layers 1 --mtp-detach-heads").unjudged["loss"]


def test_sizes_must_agree_with_real_weights(plan):
    assert not reading(plan("--num-layers 4 --hidden-size 64", miniature=False)).refusal
    assert "--num-layers 5 differs" in reading(plan("--num-layers 5", miniature=False)).refusal
    assert "--num-experts 8 differs" in reading(plan("--num-experts 8", miniature=False)).refusal


@pytest.mark.parametrize("value", ["([0]*1+[1]*2+[0])", "[0,1]+[1,0]", "([0]+([1])*2+[0]*1)*1", [0, 1, 1, 0]])
def test_a_pattern_of_layers_is_read(value):
    assert layer_pattern(value, 4) == [0, 1, 1, 0]


def test_a_schedule_in_samples_is_followed_in_steps(plan):
    recipe = plan("--lr 0.4 --global-batch-size 8 --lr-warmup-samples 16 --train-samples 48").recipe
    assert recipe.rates == pytest.approx([0, 0.2, 0.4, 0.3, 0.2])
    assert recipe.eps == 1e-8


def test_only_a_warmup_that_is_too_slow_to_judge_is_cut(plan):
    slow = plan("--lr 1e-4 --lr-warmup-iters 2000")
    assert slow.recipe.rates[2] == 1e-4
    assert "--lr-warmup-iters 2000" in reading(slow).notes[0]
    assert plan("--lr 1e-2 --lr-warmup-iters 10").recipe.rates[2] == pytest.approx(2e-3)


def test_the_file_lies_between_the_extended_backend_and_the_inline_options(plan):
    text = "--weight-decay 0.3 --clip-grad $CLIP --tensor-model-parallel-size 8"
    cell = plan(text, "megatron_stock", inline={"clip_grad": 2.0, "tensor_model_parallel_size": None})
    assert (cell.recipe.betas[1], cell.recipe.weight_decay, cell.recipe.clip) == (0.999, 0.3, 2.0)
    assert not reading(cell).refusal
    assert "tensor_model_parallel_size" not in cell.backend.options


def test_an_inline_null_frees_the_stage(plan):
    cell = plan(
        {"zero_optimization": {"stage": 3}}, "deepspeed", "dp2_zero2", {"zero_optimization": {"stage": None}}
    )
    assert (cell.backend.options, reading(cell).refusal) == ({"zero_optimization": {}}, None)


def test_auto_gives_the_ranks_the_recipe_that_the_truth_follows(plan, qwen2):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-8, "betas": "auto"}}
    cell = plan({"gradient_clipping": "auto"}, "deepspeed", inline={"optimizer": optimizer})
    assert (cell.recipe.lr, cell.recipe.betas, cell.recipe.clip) == (1e-3, qwen2.recipe.betas, None)
    params = {"lr": 1e-3, "eps": 1e-8, "betas": list(qwen2.recipe.betas)}
    assert filled_options(cell) == {"optimizer": {"type": "AdamW", "params": params}}


def test_any_other_backend_takes_the_mapping_as_it_is(plan):
    assert plan("attn_implementation: eager", "hf").backend.options == {"attn_implementation": "eager"}


def test_a_value_that_is_set_aside_counts_for_resume_and_stays_out_of_reports(plan):
    first, second = (plan(f"--data-path /private/{name}").model_dump_json() for name in "ab")
    assert first != second
    assert "/private" not in first


WRONG = {
    "theta": ("megatron", "--rotary-base 10000 --mamba-head-dim 8"),
    "flag_typo": ("megatron", "--log-intervall 1"),
    "other_tp": ("megatron", "--tensor-model-parallel-size 2"),
    "idle_typo": ("deepspeed", '{"fp16": {"enabled": "auto", "los_scale": 0}}'),
    "monitor_typo": ("deepspeed", '{"wandb": {"enabled": true, "projekt": "ours"}}'),
}


@pytest.fixture(scope="module")
def run(run_matrix, tmp_path_factory):
    backends = tmp_path_factory.mktemp("conf") / "backend"
    backends.mkdir()
    for name, (extends, text) in WRONG.items():
        (backends / f"{name}.txt").write_text(text)
        (backends / f"{name}.yaml").write_text(f"extends: {extends}\noptions_file: {name}.txt")
    cells = (
        "{backend:our_ds_config,layout:dp2_zero2,checks:[step]}",
        "{backend:our_flags,layout:tp2_sp,dtype:bf16,checks:[step]}",
        f"{{backend:[{','.join(WRONG)}],checks:[weights,logits]}}",
    )
    folders = "--config-dir", backends.parent, "--config-dir", "examples/conf"
    return run_matrix(*folders, f"sweep.include=[{','.join(cells)}]")


@pytest.mark.parametrize(
    ("backend", "set_aside", "idle"),
    [("our_ds_config", "steps_per_print", "pin_memory"), ("our_flags", "--data-path", "--transformer-impl")],
)
def test_the_examples_pass_and_list_what_was_not_used(run, backend, set_aside, idle):
    assert run.statuses(backend=backend) == {"step": "pass"}
    result = run.result(backend=backend)
    assert len(set(result["cell"]["recipe"]["rates"])) > 1
    assert any("set aside" in note and set_aside in note for note in result["notes"])
    assert any(note.startswith("Not witnessed") and idle in note for note in result["notes"])


def test_a_flag_that_changes_the_maths_takes_effect(run):
    assert run.statuses(backend="theta") == {"weights": "fail", "logits": "fail"}
    assert "--rotary-base 10000 differs" in run.row("weights", backend="theta")["reason"]
    assert any("--mamba-head-dim (the engine never" in note for note in run.result(backend="theta")["notes"])


@pytest.mark.parametrize(
    ("backend", "said"),
    [
        ("flag_typo", "'--log-intervall'. Did you mean '--log-interval'?"),
        ("other_tp", "Run with layout=tp2."),
        ("idle_typo", "los_scale"),
        ("monitor_typo", "projekt"),
    ],
)
def test_a_wrong_entry_is_an_error_by_name(run, backend, said):
    row = run.row("logits", backend=backend)
    assert row["status"] == "error"
    assert said in row["reason"]
