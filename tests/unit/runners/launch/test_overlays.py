import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from matrix.config.backend.requirements import over_requirements, read_requirements
from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from matrix.planning.rerun import as_typed
from runners.errors import UsageError
from runners.launch.overlays import overlay

PYTHON = Path(sys.executable)


def test_runs_at_once_share_one_install_and_a_damaged_one_is_made_again(wheel_index, caplog):
    index = wheel_index({"1.0": "FACTOR = 1"})
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: overlay(PYTHON, ["knob==1.0"], "", index), range(4)))
    assert len(caplog.records) == 1
    (folder / "knob.py").unlink()
    assert (overlay(PYTHON, ["knob==1.0"], "", index) / "knob.py").read_text() == "FACTOR = 1"


def test_a_rebuilt_wheel_gets_a_new_folder(wheel_index, tmp_path):
    wheel = tmp_path / "knob-1.0-py3-none-any.whl"
    for source in ("FACTOR = 1", "FACTOR = 2"):
        index = wheel_index({"1.0": source})
        wheel.write_bytes(Path(index["PIP_FIND_LINKS"], wheel.name).read_bytes())
        folder = overlay(PYTHON, read_requirements([wheel], "pip"), "", {"PIP_NO_INDEX": "1"})
        assert (folder / "knob.py").read_text() == source


def test_a_range_keeps_its_comma_on_the_command_line():
    wanted = ("a>=1,<2", "b")
    (request,) = compose_requests(parse_command_line([f"pip={as_typed(wanted)}"]))
    assert request.settings.pip == wanted


def test_a_later_requirement_replaces_that_of_the_same_package():
    assert over_requirements(["megatron_core==0.15.0", "a"], ["Megatron-Core==0.16"]) == (
        "Megatron-Core==0.16",
        "a",
    )


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("deepspeed=0.19.2", "Write it as deepspeed==0.19.2"),
        ("knob; python_version < '3'", "pip would skip knob in silence"),
        ("--upgrade", "is not a requirement"),
        ("./checkout", "A checkout goes in env.PYTHONPATH"),
        ("absent-1.0-py3-none-any.whl", "is not a file"),
        ("knob @ git+https://example.org/knob@main", "a branch or a tag can move"),
        ("knob @ https://me:secret@example.org/knob.whl", "takes no password"),
    ],
)
def test_a_requirement_that_could_mislead_is_refused(typed, message):
    with pytest.raises(UsageError, match=message) as raised:
        read_requirements([typed], "pip")
    assert "secret" not in str(raised.value)
