"""A row's pictures: in a column or among its messages' parts, as files or as bytes."""

import base64
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matrix.config.data.columns import plain_name
from matrix.config.data.messages import from_text, is_picture_part
from matrix.config.data.table import BadRow
from runners.declared.prompts import PICTURE_MARK, Chat, Completion, Illustrated, Prompt, Tokens, with_texts

COLUMNS = ("images", "image")
_LONGEST_SIDE = 224  # pixels. That is 64 tokens of Qwen2.5-VL


def find_sources(row: Any) -> tuple[list[Any], str | None]:
    """What stands for each of the row's pictures, and the column that they are in, if they have their own."""
    values = {plain_name(name): value for name, value in row.items()} if isinstance(row, dict) else {}
    for column in COLUMNS:
        value = values.get(column)
        value = from_text(value) if isinstance(value, str) and value.startswith("[") else value
        listed = value if isinstance(value, list) else [value]
        if sources := [source for source in listed if source and isinstance(source, str | bytes | dict)]:
            return sources, column
    if values.get("input_ids") and values.get("pixel_values"):  # as a processor leaves them
        return [values["pixel_values"]], "pixel_values"
    # A preference row repeats its prompt in both answers.
    return list(_in_parts([value for name, value in values.items() if name != "rejected"] or row)), None


def _in_parts(value: Any) -> Iterator[Any]:
    value = from_text(value) if isinstance(value, str) and value.startswith("[{") else value
    if is_picture_part(value):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            if not isinstance(inner, int | float):
                yield from _in_parts(inner)


def illustrated(prompt: Prompt, sources: Sequence[Any], data: Path) -> Prompt:
    if sources and isinstance(prompt, Tokens):
        problem = "it has pictures, and matrix cannot place them among input_ids. Give the row as text."
        return Illustrated(prompt=prompt, pictures=(), problem=problem)
    if not (sources and isinstance(prompt, str | Chat | Completion)):
        return prompt
    try:
        pictures = tuple(_small_jpeg(source, data) for source in sources)
        return Illustrated(prompt=_with_marks(prompt, len(pictures)), pictures=pictures)
    except BadRow as problem:
        return Illustrated(prompt=prompt, pictures=(), problem=str(problem))


def _with_marks(prompt: str | Chat | Completion, count: int) -> str | Chat | Completion:
    """Pictures that the text does not place come first, as TRL puts them."""
    texts: list[str] = []

    def see(text: str) -> str:
        texts.append(text)
        return text

    with_texts(prompt, see)
    if (num_marks := sum(text.count(PICTURE_MARK) for text in texts)) > count:
        raise BadRow(f"its text has {num_marks} places for pictures, and it has {count}.")
    roles = [message.role for message in prompt.messages] if isinstance(prompt, Chat) else []
    first = roles.index("user") if "user" in roles else 0
    texts[first] = PICTURE_MARK * (count - num_marks) + texts[first]
    return with_texts(prompt, lambda _: texts.pop(0))


def _small_jpeg(source: Any, data: Path) -> str:
    from PIL import Image, ImageOps  # slow to import, and most data is text

    name, file = _opened(source, data)
    try:
        with Image.open(file) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "is too large" if isinstance(error, Image.DecompressionBombError) else "is damaged"
        raise BadRow(f"{name} {cause}, or is no picture. Save it again as PNG or JPEG.") from None
    upright.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    upright.save(saved := io.BytesIO(), "JPEG", quality=90)
    return base64.b64encode(saved.getvalue()).decode()


def _opened(source: Any, data: Path) -> tuple[str, Path | io.BytesIO]:
    """What to call it, and what to read."""
    while isinstance(source, dict):
        keys = "bytes", "image", "image_url", "url", "path", "value"
        source = next((source[key] for key in keys if source.get(key)), None)
    if isinstance(source, bytes):
        return "its picture", io.BytesIO(source)
    if not isinstance(source, str):
        raise BadRow(
            "a message has a place for a picture, and the row has none. Put it in a column `images`."
        )
    if source.startswith("data:"):
        try:
            return "its picture", io.BytesIO(base64.b64decode(source.partition(",")[2]))
        except ValueError:
            raise BadRow("its picture is damaged: it is not in base64.") from None
    if source.startswith(("http://", "https://")):
        raise BadRow("its picture is a URL, which matrix does not fetch. Download it, and give its path.")
    given = os.path.expanduser(source.removeprefix("file://"))
    beside = (data if data.is_dir() else data.parent) / given
    if not (path := next(filter(os.path.isfile, (beside, Path(given))), None)):
        raise BadRow(f"its picture {given[:200]} is not there. Give its path from the data's folder.")
    return f"its picture {path}", path
