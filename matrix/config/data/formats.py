"""Finds out a data set's format, by its first bytes and then by its name, and opens it."""

import json
import re
from pathlib import Path

from matrix.config.data.arrow import SAVED_METADATA, is_saved_data_set, read_arrow, read_parquet, read_saved
from matrix.config.data.columns import Columns
from matrix.config.data.delimited import read_delimited, table_in_text
from matrix.config.data.indexed import INDEX_SIGNATURE, is_prefix, read_indexed
from matrix.config.data.json_rows import is_json, read_json, rows_in
from matrix.config.data.table import Table, first_lines, line_by_line, listed
from matrix.config.files.csv_file import COMMA_FIRST, TAB_FIRST
from matrix.config.files.text import read_start
from matrix.config.files.yaml_file import load_yaml_data
from runners.errors import UsageError
from runners.models.checkpoint.files import refuse_pointer

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_SUGGESTED = (".parquet", ".jsonl", ".csv", ".tsv", ".arrow", ".idx", ".json")
# Python's quotes too, so that its form of a mapping is refused as JSON.
_JSON_START = re.compile(r"""(\[\s*)*\{\s*["']|[\[{]$""")
_TOKEN_IDS = re.compile(r"\d+([ ,\t]+\d+){7,}")
_CONVERT = "Save it as JSON Lines, Parquet or CSV."
_UNPACK = "Unpack it, and give what it holds."
_FOREIGN = (".xlsx", ".xls", ".ods", ".docx", ".pt", ".pth", ".pkl", ".npy", ".npz", ".safetensors", ".xml")
_BYTES_LOOKED_AT = 8192
_FOREIGN_SIGNATURES = (
    (rb".{257}ustar(\x0000|  \0)", "a tar archive", _UNPACK),
    (rb"PK\x03\x04|PK\x05\x06", "a zip archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a|!<arch>\n", "an archive", _UNPACK),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _UNPACK),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ", "compressed twice", _UNPACK),
    (rb"PAR1\x15|ARROW1\0|\xff{4}|MMIDIDX\0", "a compressed table", _UNPACK),
    (rb"\x80[\x02-\x05]", "a pickle", _CONVERT),
    (rb"%PDF-", "a PDF", _CONVERT),
    (rb"\{\\rtf", "an RTF document", _CONVERT),
    (rb"WARC/\d", "a web archive", _CONVERT),
)
_MARKUP = re.compile(r"\s*<(\?xml|!doctype html|html[\s>])", re.IGNORECASE)
# Without those that logs and old editors leave in text, such as the escape and Ctrl-Z.
_CONTROL = re.compile(r"[\x00-\x07\x0e-\x19\x1c-\x1f]")


def open_table(path: Path, columns: Columns) -> Table:
    if path.is_dir():
        return _folder(path)
    if is_prefix(path):
        path = Path(f"{path}.idx")
    if path.name in SAVED_METADATA and is_saved_data_set(path.parent) and any(path.parent.glob("**/*.arrow")):
        return read_saved(path.parent)
    refuse_pointer(path)
    suffix = _suffix(path)
    start = _first_bytes(path)
    index = path.with_suffix(".idx") if suffix == ".bin" else path
    if index.is_file() and _first_bytes(index) == INDEX_SIGNATURE:
        return read_indexed(index)
    if start.startswith(b"PAR1\x15") or path.suffix.lower() in (".parquet", ".pq"):
        return read_parquet(path)
    if start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")) or path.suffix.lower() in (".arrow", ".feather"):
        return read_arrow(path)
    _refuse_foreign(path, suffix)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(path, columns)
    if suffix in (".yaml", ".yml"):
        return listed(rows_in(load_yaml_data(path), columns))
    if suffix in (".csv", ".tsv"):
        return read_delimited(path, columns, COMMA_FIRST if suffix == ".csv" else TAB_FIRST)
    return _text(path, columns)


def _suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return name.with_suffix("").suffix if name.suffix in _COMPRESSED else name.suffix


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(len(INDEX_SIGNATURE))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _folder(path: Path) -> Table:
    if is_saved_data_set(path):
        return read_saved(path)
    files = [file for file in path.rglob("*") if _suffix(file) in _SUGGESTED]
    if not files:
        raise UsageError(f"{path} is a folder. Give one file of it.")
    best = min(files, key=lambda file: ("train" not in file.name, _SUGGESTED.index(_suffix(file)), file))
    if is_saved_data_set(best.parent):
        raise UsageError(f"{path} is a folder. Give one data set of it, such as {best.parent}.")
    raise UsageError(f"{path} is a folder. Give one file of it, such as {best}.")


def _text(path: Path, columns: Columns) -> Table:
    lines = [line.strip() for _, line in first_lines(path, 5)]
    if lines and (_JSON_START.match(lines[0]) or all(line[0] == "[" and is_json(line) for line in lines)):
        return read_json(path, columns)
    if lines and all(map(_TOKEN_IDS.fullmatch, lines)):
        raise UsageError(f"{path} looks like token ids. Save them as input_ids, in JSON Lines or Parquet.")
    return table_in_text(path, columns) or line_by_line(path, lambda _, line: line.strip())


def _refuse_foreign(path: Path, suffix: str) -> None:
    """Names a file that is not read, so that it is not taken for lines of text."""
    if suffix in _FOREIGN:
        raise UsageError(f"{path}: {suffix} files are not read. {_CONVERT}")
    start = read_start(path, _BYTES_LOOKED_AT)
    for signature, kind, fix in _FOREIGN_SIGNATURES:
        if re.match(signature, start, re.DOTALL):
            raise UsageError(f"{path} is {kind}, which is not read. {fix}")
    if suffix == ".bin":
        raise UsageError(
            f"{path}: a .bin file is read only as Megatron's, with its .idx beside it. "
            "Else save its tokens as input_ids, in JSON Lines or Parquet."
        )
    encoding = json.detect_encoding(start)
    text = start.decode(encoding, "replace")
    # An array of token ids has zero bytes where UTF-16 or UTF-32 with no byte order mark has them.
    is_array = encoding.endswith(("-le", "-be")) and 2 * sum(map(str.isascii, text)) < len(text)
    num_controls = len(_CONTROL.findall(text))
    is_undecoded = "\ufffd" in text[:-1]  # the last character may be cut
    if is_array or text.count("\0") > 1 or num_controls > (0 if is_undecoded else 1 + len(text) // 50):
        raise UsageError(f"{path} is a binary file of a kind that is not read. {_CONVERT}")
    if _MARKUP.match(text):
        raise UsageError(f"{path} is XML or a web page, which is not read. {_CONVERT}")
