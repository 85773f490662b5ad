import pytest

from tests.conftest import PLANTED


@pytest.fixture(scope="session")
def run_scripts(run_planted, backend_folder):
    """Each case is a name, with a script's command line or a whole backend file, and the rest of its cell."""

    def run(cases, *arguments, **options):
        files = {name: case[0] for name, case in cases.items()}
        folder = backend_folder(
            {
                name: {"script": f"scripts/{file}"} if isinstance(file, str) else file
                for name, file in files.items()
            }
        )
        (folder / "scripts").symlink_to(PLANTED / "scripts")
        cells = [f"backend={name} {cell}".strip() for name, (_, cell, *_) in cases.items()]
        return run_planted(cells, "--config-dir", folder, *arguments, **options)

    return run
