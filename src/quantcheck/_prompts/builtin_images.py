"""The built-in image prompts. Their images are drawn here."""

from collections.abc import Callable

from PIL import Image, ImageDraw

from quantcheck._options.presets import Preset
from quantcheck._prompts.images import encoded
from quantcheck._prompts.messages import image_part
from quantcheck._prompts.rows import IMAGE, Prompt

_Painter = Callable[[], Image.Image]


def shapes() -> Image.Image:
    image = Image.new("RGB", (224, 224), "white")
    pen = ImageDraw.Draw(image)
    pen.ellipse((14, 20, 124, 130), fill="red")
    pen.rectangle((130, 125, 210, 205), fill="blue")
    return image


def sign() -> Image.Image:
    image = Image.new("RGB", (640, 160), "gold")
    pen = ImageDraw.Draw(image)
    pen.rectangle((6, 6, 633, 153), outline="black", width=6)
    pen.text((320, 80), "FERRY AT 9:45", fill="black", anchor="mm", font_size=72)
    return image


def stripes() -> Image.Image:
    image = Image.new("RGB", (200, 480))
    for row, colour in enumerate(("green", "white", "orange", "purple")):
        image.paste(colour, (0, 120 * row, 200, 120 * (row + 1)))
    return image


def chart() -> Image.Image:
    image = Image.new("RGB", (1280, 960), "white")
    pen = ImageDraw.Draw(image)
    pen.text((640, 70), "Rainy days", fill="black", anchor="mm", font_size=64)
    for column, (month, days) in enumerate({"May": 6, "June": 14, "July": 3, "August": 9}.items()):
        middle, top = 235 + 270 * column, 840 - 45 * days
        pen.rectangle((middle - 90, top, middle + 90, 840), fill="teal")
        pen.text((middle, top - 32), str(days), fill="black", anchor="mm", font_size=48)
        pen.text((middle, 890), month, fill="black", anchor="mm", font_size=48)
    pen.line((80, 840, 1200, 840), fill="black", width=4)
    return image


# The first image is small, since a recording keeps the vision tower's activations for it.
# The questions are part of the prompts' digests, so their wording is fixed.
_QUICK: dict[str, tuple[_Painter, ...]] = {
    "Describe the shapes in this picture, and their colours.": (shapes,),
    "Describe this sign, and say what is written on it.": (sign,),
    "Describe each of these two pictures.": (shapes, sign),
}
_LONGER: dict[str, tuple[_Painter, ...]] = {
    "Describe the stripes, from the top to the bottom.": (stripes,),
    "What does this chart show, and which bar is the tallest?": (chart,),
}


def image_prompts(preset: Preset) -> list[Prompt]:
    questions = _QUICK if preset.name == "quick" else _QUICK | _LONGER
    return [
        Prompt(
            origin=f"built-in image prompt {number}",
            kind=IMAGE,
            messages=[
                {
                    "role": "user",
                    "content": [
                        *(image_part(encoded(draw())) for draw in painters),
                        {"type": "text", "text": question},
                    ],
                }
            ],
            cut_to=preset.longest_prompt,
        )
        for number, (question, painters) in enumerate(questions.items(), start=1)
    ]
