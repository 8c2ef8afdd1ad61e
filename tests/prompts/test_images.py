"""Images in prompts, in the forms that people have them."""

import base64
import io
import json
import math

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from quantcheck import QuantcheckError
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import PRESETS
from quantcheck._prompts import builtin_images, images
from quantcheck._prompts.image_prompts import with_image_prompts
from quantcheck._prompts.sources import load_prompts

QUICK, QUESTION, IMAGE = PRESETS["quick"], "What is this?", builtin_images.shapes()


def saved(image, format="PNG", **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


URL = f"data:image/png;base64,{base64.b64encode(saved(IMAGE)).decode()}"


def loaded(source, max_images=math.inf):
    return with_image_prompts(load_prompts(source, QUICK), QUICK, max_images, "it takes no more")


def chat(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]}


def assert_asks_about_the_image(prompt):
    assert (prompt.kind, prompt.preview) == ("image", QUESTION)
    assert [images.decoded(url).tobytes() for url in prompt.images] == [IMAGE.tobytes()]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my images").mkdir()
    IMAGE.save(tmp_path / "my images/é.png")
    return tmp_path


@pytest.mark.parametrize(
    "row",
    [
        chat({"type": "image_url", "image_url": {"url": URL}}),
        chat({"type": "image_url", "image_url": {"url": "my images/é.png", "detail": "low"}}),
        chat({"type": "image_url", "image_url": "my images\\é.png"}),
        chat({"type": "image", "image": "my images/é.png"}),
        chat({"type": "image", "text": None}) | {"images": ["my images/é.png"]},
        {"prompt": QUESTION, "Image": " my images/é.png "},
        {"conversations": [{"from": "human", "value": f"<image>\n{QUESTION}"}], "image": URL},
    ],
)
def test_each_layout_gives_the_same_prompt(folder, row):
    (folder / "rows.jsonl").write_text(json.dumps(row))
    assert_asks_about_the_image(loaded(folder / "rows.jsonl")[0])


def test_tables_data_sets_and_python_give_it_too(folder):
    (folder / "rows.csv").write_text(
        f"prompt,image\n{QUESTION},my images/é.png\nHello.,\n", "utf-8"
    )
    dataset = datasets.Dataset.from_dict({"prompt": [QUESTION], "image": [IMAGE]})
    dataset.to_parquet(folder / "rows.parquet")
    path = folder / "my images/é.png"
    cells = (IMAGE, path, path.as_uri(), saved(IMAGE, "BMP"))
    lists = ([{"prompt": QUESTION, "image": cell}] for cell in cells)
    for source in (folder / "rows.csv", folder / "rows.parquet", dataset, *lists):
        assert_asks_about_the_image(loaded(source)[0])
    assert loaded(folder / "rows.csv")[1].images == []


def test_a_photo_is_rotated_upright_and_a_clear_one_laid_on_white():
    sideways = Image.Exif()
    sideways[0x0112] = 6
    photo = images.to_data_url(saved(builtin_images.sign(), "JPEG", exif=sideways), "row", ())
    assert images.decoded(photo).size == builtin_images.sign().size[::-1]
    clear = images.to_data_url(saved(Image.new("RGBA", (4, 4))), "row", ())
    assert images.decoded(clear).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("gone.png", "gone.png is missing"),
        ("https://example.org/a.png", "a.png is remote, and is not fetched"),
        (saved(IMAGE)[:200], "can't be read"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is damaged, or not one of PNG"),
        (saved(Image.new("1", (8000, 8000))), "is 8,000 by 8,000 pixels"),
        (bytes(images.MOST_BYTES + 1), "MB, which is the limit"),
        (7, "must be a path"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_refused_by_name_unless_the_model_takes_none(cell, message):
    rows = [{"prompt": QUESTION, "image": cell}]
    with pytest.raises(QuantcheckError, match=rf"prompts\[0\]: the image .*{message}"):
        loaded(rows)
    assert [prompt.images for prompt in loaded(rows, max_images=0)] == [[]]


def test_a_row_from_the_hub_may_name_no_file(folder):
    with pytest.raises(QuantcheckError, match="may name no file"):
        images.to_data_url(str(folder / "my images/é.png"), "row", ())


@given(st.integers(0, len(saved(IMAGE)) - 1), st.binary(max_size=8))
def test_a_damaged_image_is_refused_or_can_be_shown(place, damage):
    data = saved(IMAGE)
    try:
        url = images.to_data_url(data[:place] + damage + data[place + 4 :], "row", ())
    except QuantcheckError as error:
        assert str(error).startswith("row: the image ")
    else:
        assert images.thumbnail(url).startswith("data:image/jpeg")


def test_the_built_in_images_follow_the_limit():
    counts = {
        max_images: [len(prompt.images) for prompt in loaded(["Hi."], max_images)]
        for max_images in (0, 1, 2)
    }
    assert counts == {0: [0], 1: [0, 1, 1], 2: [0, 1, 1, 2]}
    part = {"type": "image_url", "image_url": {"url": URL}}
    with pytest.raises(QuantcheckError, match="has 2 images, and it takes no more"):
        loaded([chat(part, part)], max_images=1)
    assert any(prompt.is_known_prose for prompt in loaded([chat(part)]))


@pytest.mark.parametrize(
    ("flags", "max_images"),
    [
        ("", math.inf),
        ("--language-model-only", 0),
        ("--limit-mm-per-prompt.image 1", 1),
        ("""--limit_mm_per_prompt '{"image": {"count": 3, "width": 64}}'""", 3),
        ("""--limit-mm-per-prompt '{"video": 0}'""", math.inf),
    ],
)
def test_the_limit_is_read_from_vllms_flags(flags, max_images):
    assert EngineFlags().followed_by(flags).max_images == max_images
