"""Data sets as people have them."""

import gzip
import json

import pandas
import pytest
import yaml

from matrix.config.data import json_rows, sample
from matrix.config.data.input_file import from_path
from matrix.config.data.sample import read_sample
from runners.declared.prompts import Chat, Completion, Message, Tokens
from runners.errors import UsageError

LINES = '"one"\n{"prompt": "café"}\n{"messages": [{"role": "user", "content": "three"}]}\n'
PAIRS = [(f'Say "{n}, café".\n\nTwice; please', f"{n}\t{n} \N{GRINNING FACE}") for n in range(20)]


def chat(*turns, **labelling):
    roles = ("user", "assistant") * len(turns)
    said = [Message(role=role, content=text) for role, text in zip(roles, turns, strict=False)]
    return Chat(messages=said, **labelling)


def messages(question, answer, wrap=lambda text: text):
    return [{"role": "user", "content": wrap(question)}, {"role": "assistant", "content": wrap(answer)}]


SHAPES = {
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "alpaca": lambda q, a: {
        "instruction": q.split("\n\n")[0],
        "input": q.split("\n\n")[1],
        "output": a,
        "text": "x",
    },
    "alpaca without input": lambda q, a: {"instruction": q, "input": "", "output": a},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "ultrachat": lambda q, a: {"prompt": q, "prompt_id": "7", "messages": messages(q, a)},
    "parts": lambda q, a: {
        "messages": messages(
            q, a, lambda text: [{"type": "text", "text": part} for part in (text[:2], text[2:])]
        )
    },
    "trl": lambda q, a: {"prompt": messages(q, a)[:1], "completion": messages(q, a)[1:]},
    "preference": lambda q, a: {"prompt": q, "chosen": messages(q, a), "rejected": messages(q, "no")},
    "sharegpt preference": lambda q, a: {
        "conversations": [{"from": "human", "value": q}],
        "chosen": {"from": "gpt", "value": a},
        "rejected": {"from": "gpt", "value": "no"},
    },
    "valued parts": lambda q, a: {"messages": messages(q, a, lambda text: [{"type": "text", "value": text}])},
}
# What the shapes become, where that is not a chat with every token labelled.
READINGS = {
    "completion": lambda q, a: Completion(prompt=q, completion=a),
    "alpaca": lambda q, a: chat(q.replace("\n\n", "\n"), a, assistant_only=True),
    "alpaca without input": lambda q, a: chat(q, a, assistant_only=True),
    **dict.fromkeys(["trl", "preference", "sharegpt preference"], lambda q, a: chat(q, a, num_asked=1)),
}
WRITERS = {
    "jsonl": lambda rows, path: pandas.DataFrame(rows).to_json(path, orient="records", lines=True),
    "jsonl.gz": lambda rows, path: pandas.DataFrame(rows).to_json(path, orient="records", lines=True),
    "jsonl.bz2": lambda rows, path: pandas.DataFrame(rows).to_json(path, orient="records", lines=True),
    "csv.xz": lambda rows, path: pandas.DataFrame(rows).to_csv(path),
    "feather": lambda rows, path: pandas.DataFrame(rows).to_feather(path),
    "json": lambda rows, path: path.write_text(json.dumps(rows, indent=1)),
    "wrapped.json": lambda rows, path: path.write_text(json.dumps({"version": 1, "data": rows})),
    "jq.json": lambda rows, path: path.write_text("\n".join(json.dumps(row, indent=1) for row in rows)),
    "yaml": lambda rows, path: path.write_text(yaml.safe_dump(rows)),
    "parquet": lambda rows, path: pandas.DataFrame(rows).to_parquet(path, row_group_size=7),
    "csv": lambda rows, path: pandas.DataFrame(rows).to_csv(path),
    "tsv": lambda rows, path: pandas.DataFrame(rows).to_csv(path, sep="\t", index=False),
}


def prompts(path, column=()):
    return read_sample(path, 32, column=column)[0]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_format_gives_the_same_conversations_and_the_same_sample(tmp_path, shape):
    samples = set()
    for suffix, save in WRITERS.items():
        save([SHAPES[shape](*pair) for pair in PAIRS], path := tmp_path / f"data.{suffix}")
        assert prompts(path) == tuple(READINGS.get(shape, chat)(*pair) for pair in PAIRS), suffix
        samples.add(str(read_sample(path, 5, seed=1)[0]))
    assert len(samples) == 1
    assert str(read_sample(path, 5, seed=2)[0]) not in samples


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
    assert prompts(write("p.jsonl", content)) == ("one", "café", chat("three"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", 'Say "hi", you.\r\n\r\n{x}\n'),
        ("p.csv", 'id,Prompt \r\n1,"Say ""hi"", you."\r\n,\r\n2,{x}\r\n3,\r\n'),
        ("p.csv", 'sep=;\nExported today\n\ntext;n\n"Say ""hi"", you.";1\ntext;n\n{x}\n'),
        ("p.csv", '```csv\ntext\n"Say ""hi"", you."\n{x}\n```\n'),
        ("p.txt", 'id\tprompt\n1\tSay "hi", you.\n2\t{x}\n'),
        ("p.tsv", 'text\nSay "hi", you.\n{x}\n'),
        ("p.yml", '- Say "hi", you.\n- ""\n- "{x}"\n'),
        ("p.json", json.dumps({"prompt": ['Say "hi", you.', "{x}"]})),
    ],
)
def test_texts(write, name, content):
    assert prompts(write(name, content)) == ('Say "hi", you.', "{x}")


def test_empty_rows_are_counted_and_do_not_move_the_sample(write):
    rows = [json.dumps({"text": f"row {n}", "id": n}) for n in range(50)]
    empty = ['{"text": ""}', '{"text": null}', '{"text": " "}', '{"messages": []}', '{"text": NaN}']
    drawn, origin = read_sample(write("gaps.jsonl", "\n".join(empty + rows)), 8)
    assert drawn == read_sample(write("whole.jsonl", "\n".join(rows)), 8)[0]
    assert (origin.num_rows, origin.num_empty, origin.columns, origin.unread_columns) == (
        55,
        5,
        ("text",),
        ("id",),
    )


def test_a_large_file_is_sampled_from_end_to_end(write, monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROWS_READ", 100)
    drawn, origin = read_sample(write("p.txt", "\n".join(map(str, range(5000)))), 32)
    assert (len(drawn), origin.num_read, origin.num_rows) == (32, 100, 5000)
    assert int(drawn[0]) < 1000 < 4000 < int(drawn[-1])
    assert origin.places == tuple(f"line {int(text) + 1}" for text in drawn)


def test_tool_calls_are_the_same_from_parquet_which_gives_each_message_every_key(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [
        {"role": "user", "content": "1?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "1"},
    ]
    expected = (
        *chat("1?").messages,
        Message(role="assistant", content="", extra={"tool_calls": [call]}),
        Message(role="tool", content="1", extra={"tool_call_id": "1"}),
    )
    for suffix in ("jsonl", "parquet"):
        WRITERS[suffix]([{"messages": turns, "tools": '[{"name": "add"}]'}], path := tmp_path / f"p.{suffix}")
        assert prompts(path) == (Chat(messages=expected, tools=[{"name": "add"}]),)


def test_llama_factorys_calls_and_reasoning_are_those_that_a_template_reads(write):
    call, schema = {"name": "add", "arguments": {"a": 1}}, {"name": "add"}
    turns = [{"from": "human", "value": "1?"}, {"from": "function_call", "value": json.dumps(call)}]
    parts = [{"type": "reasoning", "value": "hm"}, {"type": "tool_call", "value": json.dumps(call)}]
    rows = [
        {"conversations": turns, "tools": json.dumps([schema])},
        {"messages": [{"role": "assistant", "content": parts, "loss_weight": 1.0}]},
    ]
    sharegpt, valued = prompts(write("p.json", json.dumps(rows)))
    calls = {"tool_calls": [{"type": "function", "function": call}]}
    assert sharegpt.messages[1] == Message(role="assistant", content="", extra=calls)
    assert sharegpt.tools == ({"type": "function", "function": schema},)
    assert valued.messages[0].extra == {**calls, "reasoning_content": "hm", "weight": 1}
    assert valued.assistant_only


@pytest.mark.parametrize(
    ("content", "completion"),
    [("prompt,completion\nIt is, blue.\n", " blue."), ("prompt, completion\nIt is, blue.\n", "blue.")],
)
def test_a_space_between_joined_texts_is_kept_unless_it_is_layout(write, content, completion):
    assert prompts(write("p.csv", content)) == (Completion(prompt="It is", completion=completion),)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "My SECRET is this. Is it?,yes\nAnother one, too,no\n"),
        ("p.txt", "My SECRET is this. Is it?\tyes\nAnother one\tno\n"),
        ("p.json", '{"Is my SECRET safe?": "yes"}'),
        ("p.jsonl", '{"text": {"a": "SECRET"}}'),
        ("p.jsonl", '{"text": [{"type": "SECRET"}]}'),
        ("p.yaml", "prompts: [{say: SECRET}]"),
    ],
)
def test_an_error_quotes_no_data(write, name, content):
    with pytest.raises(UsageError, match=name) as raised:
        from_path(str(write(name, content))).drawn(0, None)
    assert "SECRET" not in str(raised.value).partition(name)[2]


def test_a_collated_batch_loses_only_its_padding(write):
    batch = {"input_ids": [[5, 6, 7], [0, 8, 9]], "attention_mask": [[1, 1, 1], [0, 1, 1]]}
    assert prompts(write("p.json", json.dumps(batch))) == (Tokens(ids=(5, 6, 7)), Tokens(ids=(8, 9)))
    batch["labels"] = [[-100, 6, 7], [-100, -100, 9]]
    assert prompts(write("p.json", json.dumps(batch)))[1] == Tokens(ids=(8, 9), labels=(-100, 9))


def test_column_picks_the_text(write):
    path = write("p.csv", "Title,Body Text,prompt\na,b,c\n")
    assert prompts(path, ["body text"]) == ("b",)
    assert prompts(path, ["Title", "Body Text"]) == (chat("a", "b", assistant_only=True),)
    with pytest.raises(UsageError, match=r"lacks column=bdy. Its columns are: Title, Body Text, prompt"):
        prompts(path, ["bdy"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", LINES + '{"promt": "x"}', "line 4: its columns are: promt. Pick the text with column="),
        ("p.jsonl", LINES + '{"prompt": "x", "text": "y"}', "line 4: it has both prompt and text.*column="),
        ("p.jsonl", LINES + '{"prompt": "x', "line 4: not JSON"),
        ("p.jsonl", LINES + '"\\ud83d"', "line 4: it has half a character"),
        ("p.jsonl", LINES.encode("cp1252"), "line 2: not UTF-8"),
        ("p.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "2 input_ids, but 1 labels"),
        ("p.jsonl", '{"messages": [{"role": "user", "content": [{"type": "video"}]}]}', "part of type video"),
        ("p.jsonl", (LINES * 500).encode() + b'"caf\xe9"', "line 1501: not UTF-8"),
        ("p.jsonl", "\n", "has no prompts"),
        ("p.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "Cannot read"),
        ("p.csv", "sentence,label\na,1\n", "columns are: sentence, label. Pick the text with column="),
        ("p.csv", "sentence,label\nHow?,question\nGo,command\n", "columns are: sentence, label"),
        pytest.param("p.csv", f"article,summary\n{'a' * 200_000},b\n", "columns are: article", id="long"),
        ("p.csv", "prompt\n\"[{'role': 'user'}\n {'role': 'user'}]\"\n", "as numpy prints it"),
        ("p.csv", '"Say ""hi"", you."\n{x}\n', "no header that names its text.*name it .txt"),
        ("p.csv", "Die Frage\nWie geht es?\n", "columns are: Die Frage. Pick the text with column="),
        ("p.csv", "", "has no prompts"),
        ("p.csv", "messages\n[]\n", "has no prompts"),
        ("p.csv", "text\none, two\n", "line 2: it has more fields than the header"),
        ("p.csv", 'text\n"one\ntwo\n', "line 2: unexpected end of data"),
        ("p.yaml", "- Note: this", "item 1: its columns are: Note"),
        ("p.parquet", "PAR1", "as Parquet"),
        ("p.xlsx", "PK", "xlsx files are not read"),
        ("p.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git-lfs pointer"),
    ],
)
def test_an_ambiguous_or_broken_file_is_refused(write, name, content, message):
    with pytest.raises(UsageError, match=message):
        prompts(write(name, content))


def test_only_a_json_file_that_must_be_read_whole_has_a_limit(write, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_JSON_MEGABYTES", 0)
    assert len(prompts(write("lines.json", LINES))) == 3
    with pytest.raises(UsageError, match=r"over the limit of 0 MB. JSON Lines and Parquet have no limit"):
        prompts(write("list.json", '["one"]'))


def test_an_inputs_settings_may_be_given_by_their_path(write):
    write("rows.csv", "a,b\nx,y\n")
    spec = from_path(str(write("mine.yaml", "file: rows.csv\ncolumn: b\nrows: packed"))).drawn(0, None)
    assert (spec.prompts, spec.rows) == (("y",), "packed")
