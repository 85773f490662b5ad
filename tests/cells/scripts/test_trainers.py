"""The rarer things that scripts do. `make test-trainers` runs these."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.trainers
LOOP = "loop.py {model} {torch_dtype} "


# The status of `step`, and words of its reason.
CASES = {
    "compiles": (LOOP + "compiles", "", "pass", ""),
    "scaled": ({"extends": "script_torch"}, "dtype=fp16 layout=dp2", "pass", ""),
    "balances": ({"extends": "script_trl"}, "model=mixtral layout=dp2", "pass", ""),
    "declared": ({"script": f"scripts/{LOOP}means", "loss_mean": "microbatches"}, "layout=dp2", "pass", ""),
    "means": (LOOP + "means", "layout=dp2 dtype=bf16", "fail", "this is the mean of microbatch means"),
    "doubles_a": (LOOP + "lora doubles_a", "", "fail", "2 × expected, in 8 of 16"),
    "labels_padding": (LOOP + "labels_padding", "", "fail", "positions of padding have a label"),
    "no_mask": (LOOP + "labels_padding no_mask", "", "fail", "rows end in padding"),
    "zeroes_each": (LOOP + "zeroes_each", "", "fail", "the last microbatch alone"),
    "stale_rmsprop": (LOOP + "rmsprop no_zero_grad", "", "fail", "as when zero_grad is missing"),
    "coarse_rmsprop": (LOOP + "rmsprop no_masters", "dtype=bf16", "fail", "no fp32 master"),
    "fsdp": ("with_trainer.py {model} plain --bf16 {bf16} --fsdp", "layout=dp2_zero3 dtype=bf16", "pass", ""),
    "warms_up": (
        "with_trainer.py {model} plain --warmup_steps 5000",
        "",
        "pass",
        "every learning rate multiplied by",
    ),
    "shifts": (LOOP + "shifts", "", "fail", "shifted twice"),
    "leaves_one_out": (LOOP + "leaves_one_out", "", "fail", "no optimizer holds the parameter"),
    "not_frozen": ({"script": f"scripts/{LOOP}", "frozen": "lm_head"}, "", "fail", "it is frozen"),
    "also_frozen": ({"script": f"scripts/{LOOP}freezes", "frozen": "lm_head"}, "", "fail", ""),
    "other_stage": (LOOP, "layout=dp2_zero2", "fail", "runs ZeRO stage 0"),
    "other_dtype": ("loop.py {model} float32", "dtype=bf16", "fail", "computes in float32"),
    "no_objective": (
        {"script": f"{ROOT}/conf/scripts/train_dpo.py --model {{model}} --bf16 false"},
        "",
        "pass",
        "",
    ),
    "rmsprop": (LOOP + "rmsprop", "", "pass", ""),
    "resizes": (LOOP + "resizes", "", "unjudged", "has the shape (320, 64)"),
    "little_data": (LOOP + "little_data", "", "error", "exited early, after step 2"),
}


@pytest.fixture(scope="module")
def run(run_scripts):
    return run_scripts(CASES)


@pytest.mark.parametrize("name", CASES)
def test_a_step_gets_its_verdict(run, name):
    row = run.row("step", backend=name)
    assert row["status"] == CASES[name][2], row["reason"]
    assert CASES[name][3] in row["reason"]


def test_the_first_gradient_is_judged_without_a_step(run):
    assert run.row("grads", backend="little_data")["status"] == "pass"


def test_a_script_that_hangs_is_an_error_that_says_where(run_scripts):
    run = run_scripts({"sleeps": (LOOP + "hangs", "")}, "timeout=15")
    assert run.row("grads")["status"] == "error"
    assert "hangs in its first step" in run.row("grads")["reason"]
    assert "loop.py" in run.result()["log_tail"]


def test_nothing_is_uploaded(run_scripts):
    methods = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            methods.append(self.command)
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_POST = do_PUT = do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "none"}
        run = run_scripts({"uploads": (LOOP + "uploads", "checks=[loss]")}, env=env)
        server.shutdown()
    assert run.code == 0, run.stdout
    assert "GET" in methods  # reading still reaches the Hub
    assert set(methods) <= {"GET", "HEAD"}


def test_a_script_is_identical_to_another_only_if_both_take_every_step(run_scripts):
    loop = "loop.py {model} {torch_dtype} "
    cases = {"whole": (loop, "checks=[step]"), "short": (loop + "one_step", "checks=[step]")}
    run = run_scripts(cases, "against=whole")
    assert run.statuses(backend="whole") == {"step": "pass", "identical": "pass"}
    run = run_scripts(cases, "against=short")
    assert run.statuses(backend="whole") == {"step": "pass", "identical": "error"}
    assert "short ended before the phase step2" in run.row("identical", backend="whole")["reason"]
