from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from matrix.bisect import _Search
from matrix.hunting.releases import bisect
from runners.result import CheckResult


@given(st.integers(2, 30), st.integers(0, 30), st.sets(st.integers(0, 30), max_size=12), st.booleans())
def test_it_finds_the_change_among_the_releases_that_run(count, change, broken, at_first):
    def verdict_of(release):
        asked.append(release)
        return None if int(release) in broken else (int(release) < change) == at_first

    asked, running = [], [number for number in range(count) if number not in broken]
    found = bisect(list(map(str, range(count))), verdict_of)
    assert len(asked) == len(set(asked)) <= 7 + len(broken)
    before, after = [n for n in running if n < change], [n for n in running if n >= change]
    if len(running) < 2:
        assert found is None
    elif before and after:
        assert (found.before, found.after) == (str(before[-1]), str(after[0]))
        assert found.verdicts == (at_first, not at_first)
        assert found.passed_over == list(map(str, range(before[-1] + 1, after[0])))
    else:
        assert found.verdicts[0] == found.verdicts[1]


def test_a_release_that_lacks_a_check_of_the_later_ones_is_passed_over(capsys):
    class Search(_Search):
        def _run(self, release):
            statuses = {"logits": "pass", "reload": {"1": "unsupported", "2": "pass", "3": "fail"}[release]}
            checks = [CheckResult(check=check, status=status) for check, status in statuses.items()]
            return [SimpleNamespace(checks=checks)]

    found = Search("knob", ["backend=hf"], None).search(["1", "2", "3"])
    assert (found.before, found.after, found.verdicts[1]["reload"]) == ("2", "3", "fail")
    assert "knob 1: passed over: unsupported" in capsys.readouterr().out
