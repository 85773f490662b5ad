import pytest

from tests.conftest import PLANTED


@pytest.fixture(scope="session")
def run_scripts(run_planted, backend_folder):
    """Each case is a name, with a script's command line or a whole backend file, and the rest of its cell."""

    def run(cases, *arguments, preload=None, **options):
        files = {}
        for name, (file, *_) in cases.items():
            fields = {"script": f"scripts/{file}"} if isinstance(file, str) else file
            files[name] = fields | {"preload": preload} if "script" in fields else fields
        folder = backend_folder(files)
        (folder / "scripts").symlink_to(PLANTED / "scripts")
        cells = [f"backend={name} {cell}".strip() for name, (_, cell, *_) in cases.items()]
        return run_planted(cells, "--config-dir", folder, *arguments, **options)

    return run
