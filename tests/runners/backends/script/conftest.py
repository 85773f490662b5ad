import pytest
import yaml

from tests.conftest import PLANTED


@pytest.fixture(scope="session")
def run_scripts(run_planted, tmp_path_factory):
    """Each case is a name, with a script's command line or a whole backend file, and the rest of its cell."""

    def run(cases, *arguments, **options):
        folder = tmp_path_factory.mktemp("conf")
        (folder / "backend").mkdir()
        (folder / "scripts").symlink_to(PLANTED / "scripts")
        for name, (file, *_) in cases.items():
            fields = {"script": f"scripts/{file}"} if isinstance(file, str) else file
            (folder / "backend" / f"{name}.yaml").write_text(yaml.safe_dump(fields))
        cells = [f"backend={name} {cell}".strip() for name, (_, cell, *_) in cases.items()]
        return run_planted(cells, "--config-dir", folder, *arguments, **options)

    return run
