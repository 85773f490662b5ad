import pytest

from matrix.config.prompts import read_prompts
from runners.cell import Message
from runners.errors import UsageError

LINES = '"one"\n{"prompt": "café"}\n{"messages": [{"role": "user", "content": "three"}]}\n'


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", " \r\n\r\n"),
        LINES.replace('"user"', '" User "'),
    ],
)
def test_json_lines_as_people_save_them(write, content):
    assert read_prompts(write("p.jsonl", content)) == (
        "one",
        "café",
        (Message(role="user", content="three"),),
    )


def test_text_has_a_prompt_on_each_line(write):
    assert read_prompts(write("p.txt", 'Say "hi".\r\n\r\n{x}\n')) == ('Say "hi".', "{x}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '{"promt": "x"}', "line 4: no prompt found"),
        (LINES + '{"prompt": "x", "text": "y"}', "line 4: it has both"),
        ('[\n"one"\n]', "line 1: not a whole JSON value"),
        (LINES.encode("cp1252"), "line 2: not UTF-8"),
        ("\n", "has no prompts"),
    ],
)
def test_an_ambiguous_file_is_refused(write, content, message):
    with pytest.raises(UsageError, match=message):
        read_prompts(write("p.jsonl", content))
