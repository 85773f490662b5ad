"""An option takes effect in its cell, or the cell is an `error` that names it."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from runners.backends.options.idle import watch_fields
from runners.backends.protocol import RankNotes


class Case(NamedTuple):
    extends: str
    options: str
    said: str = ""
    cell: str = ""


REFUSED = {
    "fp8": Case("megatron", "fp8: hybrid", "fp8 has no effect"),
    "other_layers": Case(
        "megatron", "transformer_impl: transformer_engine", "transformer_impl has no effect"
    ),
    "no_such_kernel": Case("megatron", "attention_backend: no_such_kernel", "takes one of flash, fused"),
    "absent_kernel": Case("megatron", "attention_backend: flash", "attention_backend has no effect"),
    "no_experts": Case("megatron", "moe_token_dispatcher_type: alltoall", "the model has no experts"),
    "no_recompute": Case("megatron", "recompute_method: uniform", "recompute_granularity is not full"),
    "never_read": Case("megatron", "mamba_head_dim: 32", "mamba_head_dim has no effect"),
    "quoted_no": Case("megatron", "rotary_interleaved: 'no'", "rotary_interleaved takes true or false"),
    "other_tp": Case("megatron", "tensor_model_parallel_size: 2", "contradicts layout=single"),
    "other_dtype": Case("megatron", "params_dtype: bf16", "contradicts dtype=fp32"),
    "nested_typo": Case("deepspeed", "data_types: {grad_acum_dtype: fp32}", "'data_types.grad_accum_dtype'?"),
    "deep_typo": Case(
        "deepspeed", "checkpoint: {parallel_write: {pipelin_stage: true}}", "parallel_write.pipelin_stage"
    ),
    "auto_typo": Case("deepspeed", "zero_optimization: {stge: auto}", "'zero_optimization.stge'"),
    "other_stage": Case(
        "deepspeed", "zero_optimization: {stage: 3}", "contradicts layout=dp2_zero2", "layout:dp2_zero2"
    ),
    "other_precision": Case(
        "deepspeed", "bf16: {enabled: true}", "bf16.enabled: True contradicts dtype=fp32"
    ),
    "no_zero": Case("deepspeed", "zero_optimization: {overlap_comm: true}", "overlap_comm has no effect"),
    "quoted_false": Case(
        "deepspeed", "prescale_gradients: 'false'", "prescale_gradients takes true or false"
    ),
    "no_ddp": Case("megatron_deepspeed", "model: {overlap_grad_reduce: true}", "overlap_grad_reduce has no"),
    "rope_typo": Case("hf", "rope_parameters: {rope_thta: 5.0}", "'rope_parameters.rope_theta'?"),
    "rope_unread": Case("hf", "rope_parameters: {factor: 2.0}", "rope_parameters.factor has no effect"),
    "window_unread": Case("hf", "use_sliding_window: true", "use_sliding_window has no effect"),
    "no_hf_experts": Case("hf", "experts_implementation: eager", "experts_implementation has no effect"),
    "own_class": Case("logits_only", "kernel: fast", "kernel has no effect"),
    "hf_dtype": Case("hf", "dtype: bfloat16", "contradicts dtype=fp32"),
}
ACCEPTED = {
    "megatron_idiom": Case(
        "megatron",
        "rotary_interleaved: no, bias_activation_fusion: on, fp8: null, transformer_impl: local, "
        "attention_backend: local, params_dtype: float32, pipeline_model_parallel_size: 2, "
        "clone_scatter_output_in_embedding: off, check_for_nan_in_grad: true, variable_seq_lengths: yes, "
        "moe_token_dispatcher_type: alltoall",
        cell="layout:pp2",
    ),
    "trainer_idiom": Case(
        "deepspeed",
        "bf16: {enabled: auto}, fp16: {enabled: auto, hysteresis: 2}, train_batch_size: auto, "
        "zero_optimization: {stage: 2, reduce_bucket_size: auto, offload_optimizer: {device: none}}, "
        "data_types: {grad_accum_dtype: fp32}, model: {attn_implementation: eager}",
        cell="layout:dp2_zero2",
    ),
}


@pytest.fixture(scope="module")
def run(run_matrix, tmp_path_factory):
    backends = tmp_path_factory.mktemp("conf") / "backend"
    backends.mkdir()
    (backends / "needs_einops.yaml").write_text("extends: hf\npackages: [einops]")
    (backends / "theta.yaml").write_text("extends: hf\noptions: {rope_parameters: {rope_theta: 5.0}}")
    cells = ["{backend:[needs_einops,theta]}"]
    for name, case in (REFUSED | ACCEPTED).items():
        (backends / f"{name}.yaml").write_text(f"extends: {case.extends}\noptions: {{{case.options}}}")
        cells.append(f"{{backend:{name}{case.cell and ','}{case.cell}}}")
    return run_matrix(
        *("--config-dir", backends.parent, "--config-dir", "examples/conf"),
        f"sweep.include=[{','.join(cells)}]",
        "checks=[logits]",
    )


@pytest.mark.parametrize("name", REFUSED)
def test_an_option_that_is_wrong_or_idle_is_an_error_by_name(run, name):
    row = run.row("logits", backend=name)
    assert row["status"] == "error"
    assert REFUSED[name].said in row["reason"]


@pytest.mark.parametrize("name", [*ACCEPTED, "needs_einops"])
def test_what_is_true_of_the_cell_passes(run, name):
    row = run.row("logits", backend=name)
    assert row["status"] == "pass", row["reason"]


def test_a_nested_option_that_the_model_reads_is_judged(run):
    row = run.row("logits", backend="theta")
    assert (row["status"], row["where"]) == ("fail", "lm_head")
    assert "times the floor" in row["reason"]


@pytest.mark.parametrize(
    ("name", "option"),
    [("megatron_idiom", "check_for_nan_in_grad"), ("trainer_idiom", "data_types.grad_accum_dtype")],
)
def test_an_option_that_only_training_reaches_is_listed_as_not_witnessed(run, name, option):
    assert any(
        note.startswith("Not witnessed") and option in note for note in run.result(backend=name)["notes"]
    )


def test_a_read_in_compiled_code_is_seen():
    """On a GPU, Megatron compiles functions that read its config."""

    class Config:
        def __init__(self):
            self.scale, self.unread = 2.0, 1

    config, notes = Config(), RankNotes()
    watch_fields(SimpleNamespace(notes=notes), Config, ["scale", "unread"])
    scaled = torch.compile(lambda values: values * config.scale, backend="eager", fullgraph=True)
    assert scaled(torch.ones(1)).item() == 2.0
    assert notes.read_options == {"scale"}
