"""The built-in prompts that have pictures. The pictures are drawn here."""

from collections.abc import Callable

from PIL import Image, ImageDraw

from quantcheck._options.presets import Preset
from quantcheck._prompts.messages import picture_part
from quantcheck._prompts.pictures import encoded
from quantcheck._prompts.rows import IMAGE, Prompt

_Drawing = Callable[[], Image.Image]


def shapes() -> Image.Image:
    picture = Image.new("RGB", (224, 224), "white")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((14, 20, 124, 130), fill="red")
    pen.rectangle((130, 125, 210, 205), fill="blue")
    return picture


def sign() -> Image.Image:
    picture = Image.new("RGB", (640, 160), "gold")
    pen = ImageDraw.Draw(picture)
    pen.rectangle((6, 6, 633, 153), outline="black", width=6)
    pen.text((320, 80), "FERRY AT 9:45", fill="black", anchor="mm", font_size=72)
    return picture


def stripes() -> Image.Image:
    picture = Image.new("RGB", (200, 480))
    for row, colour in enumerate(("green", "white", "orange", "purple")):
        picture.paste(colour, (0, 120 * row, 200, 120 * (row + 1)))
    return picture


def chart() -> Image.Image:
    picture = Image.new("RGB", (1280, 960), "white")
    pen = ImageDraw.Draw(picture)
    pen.text((640, 70), "Rainy days", fill="black", anchor="mm", font_size=64)
    for column, (month, days) in enumerate({"May": 6, "June": 14, "July": 3, "August": 9}.items()):
        middle, top = 235 + 270 * column, 840 - 45 * days
        pen.rectangle((middle - 90, top, middle + 90, 840), fill="teal")
        pen.text((middle, top - 32), str(days), fill="black", anchor="mm", font_size=48)
        pen.text((middle, 890), month, fill="black", anchor="mm", font_size=48)
    pen.line((80, 840, 1200, 840), fill="black", width=4)
    return picture


# The first is small, since a recording keeps a tower's activations for it.
_QUICK: dict[str, tuple[_Drawing, ...]] = {
    "Describe the shapes in this picture, and their colours.": (shapes,),
    "Describe this sign, and say what is written on it.": (sign,),
    "Describe each of these two pictures.": (shapes, sign),
}
_LONGER: dict[str, tuple[_Drawing, ...]] = {
    "Describe the stripes, from the top to the bottom.": (stripes,),
    "What does this chart show, and which bar is the tallest?": (chart,),
}


def picture_prompts(preset: Preset) -> list[Prompt]:
    asked = _QUICK if preset.name == "quick" else _QUICK | _LONGER
    return [
        Prompt(
            origin=f"built-in picture prompt {number}",
            kind=IMAGE,
            messages=[
                {
                    "role": "user",
                    "content": [
                        *(picture_part(encoded(draw())) for draw in drawings),
                        {"type": "text", "text": question},
                    ],
                }
            ],
            cut_to=preset.longest_prompt,
        )
        for number, (question, drawings) in enumerate(asked.items(), start=1)
    ]
