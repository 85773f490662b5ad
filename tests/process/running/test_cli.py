"""Bad input gives a short message and exit 2."""

import os
import subprocess
import sys


def test_the_driver_imports_no_torch_and_needs_no_utf8_locale():
    script = "import sys; from matrix.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, "+sweep=qwen2", "dry_run=true"],
        capture_output=True,
        text=True,
        env={**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    )
    assert done.returncode == 0, done.stderr
    assert "45 cells: 36 to run, 9 unsupported" in done.stdout
