"""The size of a row, and which way up an image is, whatever the source."""

import io
import json

import datasets
import pandas as pd
import pytest
from PIL import ExifTags, Image

from quantcheck import QuantcheckError
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.images import decoded, to_data_url
from quantcheck._prompts.sources import load_prompts

QUICK = PRESETS["quick"]


def source(kind, text, folder):
    rows, path = [{"prompt": "Hi"}, {"prompt": text}], folder / f"rows.{kind}"
    if kind in ("list", "dataset"):
        return rows if kind == "list" else datasets.Dataset.from_list(rows)
    if kind == "parquet":
        pd.DataFrame(rows).to_parquet(path)
        return path
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    content = {
        "txt": f"Hi\n{text}\n",
        "csv": f"prompt\nHi\n{text}\n",
        "jsonl": "\n".join(lines),
        "json": f"[{','.join(lines)}]",
    }
    path.write_text(content[kind], "utf-8")
    return path


@pytest.mark.parametrize("kind", ["txt", "csv", "jsonl", "json", "parquet", "list", "dataset"])
def test_a_row_of_17_megabytes_is_refused_and_one_of_15_is_not(kind, tmp_path):
    # The limit is in bytes, and each of these characters takes four.
    letter = "\U0001d538"
    with pytest.raises(QuantcheckError, match=r"(line [23]|row 2|\[1\]).* limit of 16 MB"):
        load_prompts(source(kind, letter * 4_250_000, tmp_path), QUICK)
    assert len(load_prompts(source(kind, letter * 3_750_000, tmp_path), QUICK)) == 2


def sideways(format):
    """A file that is to be shown 16 wide and 32 tall, with red at the top."""
    image, exif, stream = Image.new("RGB", (32, 16), "blue"), Image.Exif(), io.BytesIO()
    image.paste("red", (0, 0, 16, 16))
    exif[ExifTags.Base.Orientation] = 6
    more = {"save_all": True, "append_images": [image.copy()]} if format == "MPO" else {}
    image.save(stream, format, exif=exif, **more)
    return stream


@pytest.mark.parametrize("is_opened", [False, True])
@pytest.mark.parametrize("format", ["JPEG", "MPO", "PNG", "TIFF", "WEBP"])
def test_an_image_is_rotated_once_as_its_exif_says(format, is_opened):
    stream = sideways(format)
    assert Image.open(stream).format == format
    given = Image.open(stream) if is_opened else stream.getvalue()
    upright = decoded(to_data_url(given, "row", ()))
    assert upright.size == (16, 32)
    assert upright.getpixel((8, 4))[0] > 200 > upright.getpixel((8, 28))[0]
