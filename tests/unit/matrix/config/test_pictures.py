"""A data set's pictures, in each of the ways that people store them."""

import base64
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from matrix.config.data.sample import read_sample

PICTURE = Image.radial_gradient("L").resize((40, 24))
ANSWER = {"role": "assistant", "content": "A spot."}


def saved(image=PICTURE, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chat(content, **columns):
    return {"messages": [{"role": "user", "content": content}, ANSWER], **columns}


def parts(picture):
    return [picture, {"type": "text", "text": "What?"}]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "spot.png").write_bytes(saved())

    def read_row(row, **options):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        return read_sample(tmp_path / "rows.jsonl", 1, **options)[0][0]

    return read_row


URI = f"data:image/png;base64,{base64.b64encode(saved()).decode()}"
SPELLINGS = {
    "unplaced": chat("What?", images=["spot.png"]),
    "one": chat("<image>What?", image="spot.png"),
    "TRL": chat(parts({"type": "image"}), images=[{"path": "spot.png", "bytes": None}]),
    "Qwen": chat(parts({"type": "image", "image": "spot.png"})),
    "OpenAI": chat(parts({"type": "image_url", "image_url": {"url": URI}})),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_prompt(read, spelling):
    expected = read(chat("<image>What?", images=["spot.png"]))
    assert len(expected.pictures) == 1 and expected.prompt.messages[0].content == "<image>What?"
    assert read(SPELLINGS[spelling]) == expected


def test_parquet_holds_the_bytes(read, tmp_path):
    row = chat("<image>What?", images=[{"bytes": saved(), "path": "elsewhere.png"}])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    assert read_sample(tmp_path / "rows.parquet", 1)[0] == (read(SPELLINGS["one"]),)


def test_a_photo_is_turned_upright(read, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    (tmp_path / "photo.jpg").write_bytes(saved(kind="JPEG", exif=exif))
    (picture,) = read(chat("What?", images=["photo.jpg"])).pictures
    assert Image.open(io.BytesIO(base64.b64decode(picture))).size == (24, 40)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (chat("What?", images=["gone.png"]), "gone.png is not there"),
        (chat("What?", images=["rows.jsonl"]), "rows.jsonl is damaged, or is no picture"),
        (chat("What?", images=["https://example.org/spot.png"]), "does not fetch"),
        (chat("<image><image>What?", images=["spot.png"]), "2 places for pictures, and it has 1"),
        (chat(parts({"type": "image"})), "the row has none"),
        ({"input_ids": [1, 2, 3], "images": ["spot.png"]}, "among input_ids"),
        ({"input_ids": [1, 2, 3], "pixel_values": [[0.5]]}, "among input_ids"),
    ],
)
def test_a_problem_is_kept_for_a_model_that_takes_pictures(read, row, problem):
    assert problem in read(row).problem


def test_column_takes_the_text_alone(read):
    assert read({"text": "A spot.", "image": "gone.png"}, column=["text"]) == "A spot."
