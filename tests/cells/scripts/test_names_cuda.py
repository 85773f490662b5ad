"""A script that calls CUDA by name runs on CPU ranks, and in the dtype that it would have on a GPU."""


def test_it_is_judged_in_its_own_dtype(run_scripts):
    run = run_scripts({"names_cuda": ("names_cuda.py", "model=own layout=dp2 dtype=bf16")}, "checks=[grads]")
    row = run.row("grads", backend="names_cuda")
    assert row["status"] == "pass", row
