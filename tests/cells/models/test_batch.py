import pytest

from runners.errors import UsageError


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ("a\nb\nc", [], "each of the 2 prompts in the batch is one token, .* Use longer prompts"),
        ("aab\nbbc", ["length=2"], "cut to length=2, is one token or repeats one, .* Raise length"),
    ],
)
def test_such_prompts_are_refused_if_they_take_every_row(plan_cell, write, prompts, settings, message):
    with pytest.raises(UsageError, match=message):
        plan_cell(f"input={write('prompts.txt', prompts)}", "batch_size=2", *settings)
