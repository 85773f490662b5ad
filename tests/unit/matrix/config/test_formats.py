"""Every kind of file is read as what it is, or refused by name; and the limit on a row holds in each."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile

import datasets
import numpy
import pandas
import pyarrow
import pytest

from matrix.config.axes import AxisResolver
from matrix.config.catalog import Catalog
from matrix.config.data.input_file import from_path
from matrix.config.data.sample import read_sample
from matrix.config.files import text
from runners.declared.prompts import Tokens
from runners.errors import UsageError

LINES = b'{"text": "one"}\n{"text": "two"}\n'
IDS = numpy.random.default_rng(0).integers(200, 50_000, 3000)
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": None}}}
CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"{n}?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "assistant", "content": "1", "reasoning_content": "hm"},
        ],
        "tools": [{"name": "add", "parameters": {"properties": {f"p{n}": {"type": "integer"}}}}],
    }
    for n in range(6)
]


def prompts(path, column=None):
    return from_path(str(path)).drawn(0, column).prompts


def tar(mode):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        member = tarfile.TarInfo("train.jsonl")
        member.size = len(LINES)
        archive.addfile(member, io.BytesIO(LINES))
    return buffer.getvalue()


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("train.jsonl", LINES)
    return buffer.getvalue()


def test_chats_with_tools_are_the_same_in_every_form_that_datasets_writes(write, tmp_path):
    source = write("chats.jsonl", "\n".join(map(json.dumps, CHATS)))
    data = datasets.load_dataset("json", data_files=str(source), cache_dir=str(tmp_path / "cache"))
    data["train"].to_parquet(tmp_path / "chats.parquet")
    data["train"].save_to_disk(tmp_path / "one")
    data["train"].save_to_disk(tmp_path / "shards", num_shards=3)
    datasets.DatasetDict(test=data["train"].select([0]), train=data["train"]).save_to_disk(
        tmp_path / "splits"
    )
    expected = prompts(source)
    assert [chat.messages[1].extra for chat in expected] == [{"tool_calls": [CALL]}] * 6
    arrow = "one/data-00000-of-00001.arrow"
    for name in (
        "chats.parquet",
        "one",
        "shards",
        "splits",
        "splits/train",
        "splits/dataset_dict.json",
        arrow,
    ):
        assert prompts(tmp_path / name) == expected, name
    assert prompts(tmp_path / "splits" / "test") == expected[:1]
    assert read_sample(tmp_path / "splits", 32)[1].split == "train"
    assert read_sample(tmp_path / "shards", 32)[1].places[3] == "row 2 of data-00001-of-00003.arrow"


def test_a_folder_that_is_not_one_data_set_names_what_to_give(tmp_path):
    rows = datasets.Dataset.from_dict({"text": ["one"]})
    datasets.DatasetDict(a=rows, b=rows).save_to_disk(tmp_path / "all" / "saved")
    with pytest.raises(UsageError, match=r"no split named train\. Give the folder of one of: a, b"):
        prompts(tmp_path / "all" / "saved")
    with pytest.raises(UsageError, match="such as") as raised:
        prompts(tmp_path / "all")
    assert prompts(str(raised.value).rpartition("such as ")[2].removesuffix(".")) == ("one",)
    next((tmp_path / "all" / "saved" / "a").glob("*.arrow")).unlink()
    with pytest.raises(UsageError, match=r"Cannot read .*arrow"):
        prompts(tmp_path / "all" / "saved" / "a")


@pytest.mark.parametrize("dtype", [numpy.uint16, numpy.int32])
def test_megatrons_own_files_give_their_documents(tmp_path, dtype):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "c.bin"), dtype)
    builder.add_document(torch.tensor([5, 6, 50_000]), [3])
    builder.add_document(torch.tensor([7, 8, 9, 10]), [1, 3])
    builder.finalize(str(tmp_path / "c.idx"))
    expected = Tokens(ids=(5, 6, 50_000)), Tokens(ids=(7, 8, 9, 10))
    assert prompts(tmp_path / "c.idx") == prompts(tmp_path / "c.bin") == expected
    axes = AxisResolver(Catalog([]))
    assert axes.input(axes.canonical("input", str(tmp_path / "c"))).drawn(0, None).prompts == expected
    (tmp_path / "c.bin").write_bytes((tmp_path / "c.bin").read_bytes()[:-1])
    with pytest.raises(UsageError, match=r"c\.bin, of a Megatron data set, is cut off"):
        prompts(tmp_path / "c.idx")
    (tmp_path / "c.bin").unlink()
    with pytest.raises(UsageError, match="is a Megatron index, and its tokens are missing"):
        prompts(tmp_path / "c.idx")


def test_a_format_is_known_by_its_content(write, tmp_path):
    pandas.DataFrame({"text": ["one", "two"]}).to_parquet(tmp_path / "part-0")
    zstd = pyarrow.compress(LINES, "zstd", asbytes=True)
    for path in (
        tmp_path / "part-0",
        write("p.jsonl.zst", zstd),
        write("packed.jsonl", gzip.compress(LINES)),
        write("unpacked.jsonl.gz", LINES),
        write("spaced.txt", LINES.replace(b"{", b"{ ")),
        write("list.txt", '["one", "two"]'),
        write("table.md", "| id | text |\n|---|---|\n| 1 | one |\n| 2 | two |\n"),
        write("titled.txt", "Export\nid;text\n1;one\n2;two\n"),
    ):
        assert prompts(path) == ("one", "two"), path.name
    with pytest.raises(UsageError, match="Cannot read"):
        prompts(write("cut.jsonl.zst", zstd[:-5]))


FOREIGN = {
    "p.tar.gz": (tar("w:gz"), "is a tar archive"),
    "p.tgz": (tar("w:gz"), "is a tar archive"),
    "tar.jsonl.xz": (tar("w:xz"), "is a tar archive"),
    "tar.csv": (tar("w"), "is a tar archive"),
    "zip.txt": (zipped(), "is a zip archive"),
    "p.gz.gz": (gzip.compress(gzip.compress(LINES)), "compressed twice"),
    "p.dat": (pickle.dumps(["one"]), "is a pickle"),
    "p.bin": (IDS.astype("u2").tobytes(), "only as Megatron's"),
    "short.tokens": (numpy.append(70, IDS).astype("u2").tobytes(), "is a binary file"),
    "wide.tokens": (IDS.astype("u4").tobytes(), "is a binary file"),
    "p.idx": (bytes(range(128)), "is a binary file"),
    "p.tfrecord": (b"\xe8\x03" + bytes(6) + b"text " * 200, "is a binary file"),
    "array.dat": (b"\x93NUMPY\x01\x00v\x00{'descr': '<U9'}" + b" " * 100, "is a binary file"),
    "p.db": (b"SQLite format 3\0\x10\0\x01\x01\0" + b"text " * 200, "is a binary file"),
    "p.pdf": (b"%PDF-1.4\n1 0 obj\n", "is a PDF"),
    "page.jsonl": (b"<!DOCTYPE html>\n<html>Sign in</html>\n", "XML or a web page"),
    "ids.txt": (b"1 2 3 4 5 6 7 8 9\n9 8 7 6 5 4 3 2 1\n", "looks like token ids"),
    "python.txt": (b"{'text': 'one'}\n{'text': 'two'}\n", "not JSON"),
    "headless.csv": (b"How are you?;good\nWhere is it?;bad\n", "no header that names its text"),
    "tabs.csv": (b"The sentence\tIts label\nHow are you?\tgood\n", "columns are: The sentence, Its label"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_what_is_not_lines_of_text_is_named(write, name):
    content, message = FOREIGN[name]
    with pytest.raises(UsageError, match=message):
        prompts(write(name, content))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".txt", ""])
@pytest.mark.parametrize("delimiter", [",", ";", "; ", "\t", "|", "^", "   "])
def test_a_table_with_an_unknown_header_is_named(write, suffix, delimiter):
    rows = [("satz", "klasse"), ("Wie geht es?", "gut"), ("Wo ist das?", "schlecht"), ("Na und?", "gut")]
    path = write(f"p{suffix}", "\n".join(map(delimiter.join, rows)))
    with pytest.raises(UsageError, match="columns are: satz, klasse"):
        prompts(path)
    if delimiter not in ("^", "   "):
        assert prompts(path, ["satz"]) == ("Wie geht es?", "Wo ist das?", "Na und?")


@pytest.mark.parametrize(
    "lines",
    [
        ("Hello, world", "Goodbye, moon"),
        ("Well, is it so?", "No, it is not.", "Yes, it is; or not."),
        ("Q: one", "Q: two", "Q: three"),
        ("<|user|>one<|end|>", "<|user|>two<|end|>", "<|user|>three<|end|>"),
        ("int a = 1;", "int b = 2;", "int c = 3;"),
        ("What is 1,000 and 2?", "What is 2,000 and 3?", "What is 3,000 and 4?"),
        ("https://a.example/one", "https://a.example/two"),
        ("[INST] one [/INST]", "\x1b[1mtwo\x1b[0m", "你好\0世界"),
    ],
)
def test_prose_and_code_are_lines_of_text(write, lines):
    assert prompts(write("p.txt", "\n".join(lines))) == lines


def test_a_long_first_word_is_not_shown_as_a_columns_name(write):
    lines = ("語" * 200 + "? Say.", "Another one.")
    assert prompts(write("p.txt", "\n".join(lines))) == lines
    with pytest.raises(UsageError, match="no header that names its text"):
        prompts(write("p.csv", "\n".join(lines)))


def _json(row):
    return json.dumps({"text": row}, ensure_ascii=False)


# How a file is made of one row, and the bytes that the format adds to the row.
SIZED = {
    "p.txt": (lambda row, path: path.write_text(f"{row}\r\nnext\n"), 0),
    "last.txt": (lambda row, path: path.write_text(f"first\n{row}"), 0),
    "p.jsonl": (lambda row, path: path.write_text(f'"a"\n"b"\n{_json(row)}\n'), 12),
    "first.jsonl": (lambda row, path: path.write_text(f'{_json(row)}\n"b"\n'), 12),
    "only.jsonl": (lambda row, path: path.write_text(_json(row)), 12),
    "p.jsonl.gz": (lambda row, path: path.write_bytes(gzip.compress(_json(row).encode())), 12),
    "p.json": (lambda row, path: path.write_text(f'[{_json(row)}, "b"]'), 0),
    "p.csv": (lambda row, path: path.write_text(f'text\n"{row[:99]}\n{row[99:]}"\n'), 3),
    "p.parquet": (lambda row, path: pandas.DataFrame({"text": [row]}).to_parquet(path), 0),
    "p.arrow": (lambda row, path: pandas.DataFrame({"text": [row]}).to_feather(path), 0),
}


@pytest.mark.parametrize("letter", ["a", "語"])
@pytest.mark.parametrize("name", SIZED)
def test_the_limit_on_a_row_is_exact(tmp_path, monkeypatch, name, letter):
    monkeypatch.setattr(text, "MAX_ROW_MEGABYTES", 1)
    (save, added), path = SIZED[name], tmp_path / name
    count, rest = divmod(10**6 - added, len(letter.encode()))
    row = letter * count + "a" * rest
    save(row, path)
    assert row in [prompt.replace("\n", "") for prompt in prompts(path)]
    save(row + "a", path)
    with pytest.raises(UsageError, match=r"(line|item|row) \d: over the limit of 1 MB"):
        prompts(path)


def test_a_row_of_51_megabytes_is_refused(write):
    with pytest.raises(UsageError, match="over the limit of 50 MB"):
        prompts(write("p.jsonl", _json("a" * 51 * 10**6)))
