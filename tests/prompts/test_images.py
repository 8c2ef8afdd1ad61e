"""Pictures in prompts, in the forms that people have them."""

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


def loaded(source, most=math.inf):
    return with_image_prompts(load_prompts(source, QUICK), QUICK, most, "it takes no more")


def chat(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]}


def assert_asks_about_the_image(prompt):
    assert (prompt.kind, prompt.preview) == ("image", QUESTION)
    assert [images.decoded(it).tobytes() for it in prompt.images] == [IMAGE.tobytes()]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my pictures").mkdir()
    IMAGE.save(tmp_path / "my pictures/é.png")
    return tmp_path


@pytest.mark.parametrize(
    "row",
    [
        chat({"type": "image_url", "image_url": {"url": URL}}),
        chat({"type": "image_url", "image_url": {"url": "my pictures/é.png", "detail": "low"}}),
        chat({"type": "image_url", "image_url": "my pictures\\é.png"}),
        chat({"type": "image", "image": "my pictures/é.png"}),
        chat({"type": "image", "text": None}) | {"images": ["my pictures/é.png"]},
        {"prompt": QUESTION, "Image": " my pictures/é.png "},
        {"conversations": [{"from": "human", "value": f"<image>\n{QUESTION}"}], "image": URL},
    ],
)
def test_each_layout_gives_the_same_prompt(folder, row):
    (folder / "rows.jsonl").write_text(json.dumps(row))
    assert_asks_about_the_image(loaded(folder / "rows.jsonl")[0])


def test_tables_data_sets_and_python_give_it_too(folder):
    (folder / "rows.csv").write_text(
        f"prompt,image\n{QUESTION},my pictures/é.png\nHello.,\n", "utf-8"
    )
    dataset = datasets.Dataset.from_dict({"prompt": [QUESTION], "image": [IMAGE]})
    dataset.to_parquet(folder / "rows.parquet")
    path = folder / "my pictures/é.png"
    cells = (IMAGE, path, path.as_uri(), saved(IMAGE, "BMP"))
    lists = ([{"prompt": QUESTION, "image": it}] for it in cells)
    for source in (folder / "rows.csv", folder / "rows.parquet", dataset, *lists):
        assert_asks_about_the_image(loaded(source)[0])
    assert loaded(folder / "rows.csv")[1].images == []


def test_a_photo_is_turned_upright_and_a_clear_one_laid_on_white():
    sideways = Image.Exif()
    sideways[0x0112] = 6
    photo = images.carried(saved(builtin_images.sign(), "JPEG", exif=sideways), "row", ())
    assert images.decoded(photo).size == builtin_images.sign().size[::-1]
    clear = images.carried(saved(Image.new("RGBA", (4, 4))), "row", ())
    assert images.decoded(clear).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("cell", "words"),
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
def test_a_bad_picture_is_refused_by_name_unless_the_model_takes_none(cell, words):
    rows = [{"prompt": QUESTION, "image": cell}]
    with pytest.raises(QuantcheckError, match=rf"prompts\[0\]: the picture .*{words}"):
        loaded(rows)
    assert [it.images for it in loaded(rows, most=0)] == [[]]


def test_a_row_from_the_hub_may_name_no_file(folder):
    with pytest.raises(QuantcheckError, match="may name no file"):
        images.carried(str(folder / "my pictures/é.png"), "row", ())


@given(st.integers(0, len(saved(IMAGE)) - 1), st.binary(max_size=8))
def test_a_damaged_picture_is_refused_or_can_be_shown(place, damage):
    data = saved(IMAGE)
    try:
        url = images.carried(data[:place] + damage + data[place + 4 :], "row", ())
    except QuantcheckError as error:
        assert str(error).startswith("row: the picture ")
    else:
        assert images.thumbnail(url).startswith("data:image/jpeg")


def test_the_built_in_pictures_follow_the_limit():
    counts = {most: [len(it.images) for it in loaded(["Hi."], most)] for most in (0, 1, 2)}
    assert counts == {0: [0], 1: [0, 1, 1], 2: [0, 1, 1, 2]}
    part = {"type": "image_url", "image_url": {"url": URL}}
    with pytest.raises(QuantcheckError, match="has 2 pictures, and it takes no more"):
        loaded([chat(part, part)], most=1)
    assert any(it.is_known_prose for it in loaded([chat(part)]))


@pytest.mark.parametrize(
    ("flags", "most"),
    [
        ("", math.inf),
        ("--language-model-only", 0),
        ("--limit-mm-per-prompt.image 1", 1),
        ("""--limit_mm_per_prompt '{"image": {"count": 3, "width": 64}}'""", 3),
        ("""--limit-mm-per-prompt '{"video": 0}'""", math.inf),
    ],
)
def test_the_limit_is_read_from_vllms_flags(flags, most):
    assert EngineFlags().followed_by(flags).max_images == most
