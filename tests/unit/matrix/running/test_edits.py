"""What counts as an edit, also when it is saved while a run goes on."""

from matrix.running.edits import Edits
from runners.provenance.reads import Reads, signature


def read(file, text):
    file.write_text(text)
    return Reads(files={str(file): signature(str(file))})


def test_a_save_between_two_cells_runs_the_first_again(tmp_path):
    edits, file = Edits(), tmp_path / "patch.py"
    edits.expect([read(file, "1"), read(file, "2")], None, [])
    assert edits.wait() == [str(file)]


def test_a_save_that_is_undone_during_a_run_counts(tmp_path):
    edits, file = Edits(), tmp_path / "patch.py"
    for _ in range(2):
        edits.expect([read(file, "tried")], None, [])
        file.write_text("undone")
        assert edits.wait() == [str(file)]


def test_after_a_killed_job_the_users_modules_are_watched(tmp_path):
    edits, file = Edits(), tmp_path / "patch.py"
    file.write_text("hang()")
    edits.expect([Reads(is_partial=True)], None, [tmp_path])
    file.write_text("pass")
    assert edits.wait() == [str(file)]
