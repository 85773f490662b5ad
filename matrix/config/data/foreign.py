"""Names the files that are not read, so that none of them is taken for lines of text."""

import json
import re
from pathlib import Path

from matrix.config.files.text import read_start
from runners.errors import UsageError

_CONVERT = "Save it as JSON Lines, Parquet or CSV."
_UNPACK = "Unpack it, and give what it holds."
_SUFFIXES = (".xlsx", ".xls", ".ods", ".docx", ".pt", ".pth", ".pkl", ".npy", ".npz", ".safetensors", ".xml")
_BYTES_LOOKED_AT = 8192
_SIGNATURES = (
    (rb".{257}ustar(\x0000|  \0)", "a tar archive", _UNPACK),
    (rb"PK\x03\x04|PK\x05\x06", "a zip archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a|!<arch>\n", "an archive", _UNPACK),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _UNPACK),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ", "compressed twice", _UNPACK),
    (rb"PAR1\x15|ARROW1\0|\xff{4}|MMIDIDX\0", "a compressed table", _UNPACK),
    (rb"\x93NUMPY", "a NumPy array", _CONVERT),
    (rb"\x80[\x02-\x05]", "a pickle", _CONVERT),
    (rb"\x89HDF", "an HDF5 file", _CONVERT),
    (rb"Obj\x01", "an Avro file", _CONVERT),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb"%PDF-", "a PDF", _CONVERT),
    (rb"\{\\rtf", "an RTF document", _CONVERT),
    (rb"WARC/\d", "a web archive", _CONVERT),
)
_MARKUP = re.compile(r"\s*<(\?xml|!doctype html|html[\s>])", re.IGNORECASE)
# Without those that logs and old editors leave in text, such as the escape and Ctrl-Z.
_CONTROL = re.compile(r"[\x00-\x07\x0e-\x19\x1c-\x1f]")


def refuse_foreign(path: Path, suffix: str) -> None:
    if suffix in _SUFFIXES:
        raise UsageError(f"{path}: {suffix} files are not read. {_CONVERT}")
    start = read_start(path, _BYTES_LOOKED_AT)
    for signature, kind, fix in _SIGNATURES:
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
