"""Failures by cause, and the first screen."""


def test_a_model_that_was_cut_is_a_gap(run_matrix):
    run = run_matrix("backend=hf", "depth=2", "checks=[loss]", "input=chat", "batch_size=4", "length=3")
    assert "depth= left 2" in run.stdout.partition("Not measured:")[2]
    assert "how the loss is averaged, because all label counts are equal" in run.stdout
