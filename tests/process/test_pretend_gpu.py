"""One cell on the pretend GPU, and one mistake that it must see. `make test-pretend-gpu` has the rest."""

from tests.support.gpus import ONE_GPU, PRETEND


def test_ranks_that_share_a_gpu_pass_and_a_tensor_on_the_host_does_not(run_planted):
    cells = "backend=megatron layout=pp2", "backend=batch_left_on_host"
    run = run_planted(cells, "--config-dir", PRETEND, "checks=[logits,step]", "steps=2", env=ONE_GPU)
    assert run.statuses(backend="megatron") == {"logits": "pass", "step": "pass"}, run.stdout
    assert run.row("logits", backend="megatron")["device"] == "cuda-shared"
    row = run.row("logits", backend="batch_left_on_host")
    assert row["status"] == "error"
    assert "Expected all tensors" in row["reason"]
