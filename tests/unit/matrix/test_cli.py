"""Bad input gives a short message and exit 2."""

import pytest

from matrix.cli import main

SWEEP = "models: [qwen2]\nbackends: [hf]\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


@pytest.fixture
def refused(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        assert main([*map(str, arguments), "dry_run=true"]) == 2
        message = capsys.readouterr().err
        assert "Traceback" not in message
        return message

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "A miniature Qwen2 on every engine"),
        ("+swep=qwen2", "Did you mean 'sweep'?"),
        ("+sweep=qwen", "Did you mean 'qwen2'?"),
        ("+sweep=qwen2 dtype=bf61", "Did you mean 'bf16'?"),
        ("+sweep=qwen2 sweep.layuots=[tp2]", "Did you mean 'layouts'?"),
        ("+sweep=qwen2 sweep.models=[]", "The sweep is empty"),
        ("model=qwen2 checks=[logit]", "Did you mean 'logits'?"),
        ("model=qwen2 checks=[]", "list of checks is empty"),
        ("backend=megatorn", "Did you mean 'megatron'?"),
        ("model=mixtrel", "Did you mean 'mixtral'?"),
        ("model=/no/such/checkpoint", "Unknown checkpoint folder '/no/such/checkpoint'"),
        ("model=qwen2 device=cdua", "Did you mean 'cuda'?"),
        ("model=qwen2 steps=0", "steps: should be greater than 0"),
        ("model=qwen2 limits.half.rsm=2", "Did you mean 'rms'?"),
        ("model=qwen2 seed=0,1", "Add -m"),
        ("model=qwen2 resume=true", "out=FOLDER"),
        ("model=qwen2 input=absent.jsonl", "Cannot read absent.jsonl"),
        ("model=qwen2 --dry-run", "write dry_run=VALUE"),
        ("--config-dir absent model=qwen2", "'absent' is not one"),
        ("qwen2", "+sweep=qwen2"),
    ],
)
def test_bad_command_line(refused, arguments, message):
    assert message in refused(*arguments.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("modles: [qwen2]", "Unknown key 'modles'. Did you mean 'models'?"),
        ("", "the sweep is empty"),
        ("models: []", "The sweep is empty"),
        (SWEEP + "models: [llama]", "line 3: models is given twice"),
        ("models:\n\t- qwen2", "Indent with spaces"),
        (SWEEP + "dtypes:\xa0[fp32]\nlayouts: [tp2]", "non-breaking space"),
        ("models: [2.10]", "put it in quotes"),
        (SWEEP + "exclude: [{dtype: bf61}]", "exclude: Unknown dtype 'bf61'"),
        (SWEEP + "exclude: [{model: qwn2}]", "exclude: Unknown model 'qwn2'"),
        (SWEEP + "exclude: [{backnd: hf}]", "Did you mean 'backend'?"),
        (SWEEP + "expect: [{backend: hf, check: grad, reason: x}]", "Did you mean 'grads'?"),
        (SWEEP + "expect: [{backend: hf, check: grads}]", "reason is missing"),
        ("sweeps: [ours]", None),
        pytest.param(BOMB, "aliases expand", id="bomb"),
        ("models: &loop [*loop]", "without bound"),
        pytest.param("#" * 1_000_001, "over the limit of 1 MB", id="large"),
        pytest.param(
            f"models: {[f'a/m{i}' for i in range(400)]}\nlayouts: {[f'dp{i}' for i in range(1, 400)]}",
            "over 100,000 cells",
            id="many",
        ),
    ],
)
def test_bad_sweep_file(refused, write, content, message):
    path = write("mine/sweep/ours.yaml", content)
    error = refused("--config-dir", "mine", "+sweep=ours")
    assert (message in error and str(path) in error) if message else "holds itself" in error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("extend: hf", "Did you mean 'extends'?"),
        ("extends: megatorn", "Did you mean 'megatron'?"),
        ("extends: ours", "extends itself"),
        ("patches: {after_biuld: [a.b]}", "Did you mean 'after_build'?"),
        ("python: /no/such/python", "not a program"),
        ("known_faults: [{reason: x, checks: step, max_error: 1, layout: '!zeor'}]", "Did you mean 'zero'?"),
    ],
)
def test_bad_backend_file(refused, write, content, message):
    write("mine/backend/ours.yaml", content)
    assert message in refused("--config-dir", "mine", "backend=ours")


def test_a_checkpoint_without_weights(refused, write):
    write("saved/config.json", '{"model_type": "qwen2"}')
    assert "has no model.safetensors" in refused("model=saved")


def test_a_misspelt_folder_gets_its_neighbour(refused, write):
    write("saved/step_100/config.json", "{}")
    assert "Did you mean 'saved/step_100'?" in refused("model=saved/step100")


def test_too_many_cpu_ranks(capsys):
    assert main(["layout=dp17", "device=cpu"]) == 2
    assert "max_cpu_ranks" in capsys.readouterr().err
