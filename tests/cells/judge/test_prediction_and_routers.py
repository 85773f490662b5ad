"""Megatron's prediction head, its routers' further losses and their bias, on one rank."""

import pytest

WHOLE = {
    "extends": "megatron_mtp",
    "options": {
        "calculate_per_token_loss": False,
        "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
        "moe_aux_loss_coeff": [0.1, 0.2, 0.3],
        "moe_z_loss_coeff": 0.01,
        "moe_router_enable_expert_bias": True,
    },
}


@pytest.fixture(scope="module")
def run(run_planted, backend_folder):
    cells = [
        "model=glm4_moe backend=whole checks=[weights,loss,grads,step]",
        "backend=[head_counts_labels,head_counts_all_positions,head_counts_before_shift] checks=[loss]",
    ]
    return run_planted(cells, "--config-dir", backend_folder({"whole": WHOLE}), "steps=2", "length=12")


@pytest.mark.parametrize("backend", ["whole", "head_counts_labels"])
def test_a_correct_cell_passes(run, backend):
    assert set(run.statuses(backend=backend).values()) == {"pass"}, run.stdout


@pytest.mark.parametrize(
    ("backend", "block"),
    [("head_counts_all_positions", "model.layers.4"), ("head_counts_before_shift", "model.layers.5")],
)
def test_a_wrong_count_is_named_at_its_block_of_the_head(run, backend, block):
    row = run.row("loss", backend=backend)
    assert (row["status"], row["where"]) == ("fail", block)
    assert "times its count of labels" in row["reason"]


@pytest.mark.parametrize(
    ("arguments", "check", "reason"),
    [
        ("backend=megatron_mtp model=gpt2", "grads", "without RoPE"),
        ("backend=megatron_mtp model=mistral", "loss", "with windows"),
        ("backend=megatron_mtp2 input=packed", "step", "predicts across documents"),
        ("backend=megatron_mtp checks=[decode]", "decode", "prediction head"),
        ("backend=megatron_router_bias model=mixtral", "step", "has no such bias"),
        ("backend=megatron_muon model=phi3", "step", "other shapes"),
    ],
)
def test_what_the_truth_cannot_follow_is_unjudged(plan_cell, arguments, check, reason):
    assert reason in plan_cell(*arguments.split()).unjudged[check]


def test_muon_takes_the_heads_matrices_and_a_gate_with_its_up_projection(plan_cell, backend_folder):
    folder = backend_folder({"both": {"extends": "megatron_muon", "options": {"mtp_num_layers": 1}}})
    cell = plan_cell("--config-dir", str(folder), "backend=both")
    gate, up = (f"model.layers.4.mlp.{name}_proj.weight" for name in ("gate", "up"))
    assert cell.recipe.stack_of(up) == (gate, up)
    assert cell.recipe.of("model.layers.4.eh_proj.weight").optimizer == "muon"
    assert cell.recipe.of("lm_head.weight").optimizer == "adamw"
    assert "emerging-optimizers" in cell.backend.packages
