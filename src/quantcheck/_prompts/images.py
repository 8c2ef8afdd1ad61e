"""An image, from a path, a data set's cell or Python, as a `data:` URL for a prompt to hold."""

import base64
import io
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from quantcheck._errors import QuantcheckError, describe
from quantcheck._files import MB

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES, MOST_PIXELS = 20 * MB, 50_000_000
# Every server takes the first three. Pillow's readers of some others run programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_THUMBNAIL = (320, 320)
# Where a row's relative paths may start. A row from the Hub has none, and may name no file.
Folders = tuple[Path, ...]


def to_data_url(source: Any, origin: str, folders: Folders) -> str:
    """An image in any form that a row may hold, as a `data:` URL.

    The image is read whole, so that one that is missing, damaged or too large is refused here.
    """
    if isinstance(source, dict):
        source = next(filter(None, map(source.get, ("bytes", "url", "path"))), None)
    is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and not _is_data(source))
    name = f"{origin}: the image" + (f" {os.fspath(source):.200}" if is_path else "")
    try:
        if hasattr(source, "getbands"):
            return encoded(_within_pixel_limit(source))
        data = _read(os.fspath(source).strip(), folders) if is_path else _bytes(source)
        image = _opened(data)
        return _url(data, image.format) if image.format in _FORMATS[:3] else encoded(image)
    except QuantcheckError as error:
        raise QuantcheckError(f"{name} {error}") from None
    except Exception as error:  # Each of Pillow's readers raises what it likes.
        raise QuantcheckError(f"{name} can't be read ({describe(error):.200}).") from None


def decoded(url: str) -> "Image":
    """The image in a `data:` URL: upright and in RGB, on white, as vLLM's server reads it."""
    return _upright_rgb(_opened(_bytes(url)))


def encoded(image: "Image", format: str = "PNG") -> str:
    """A Pillow image as a `data:` URL."""
    stream = io.BytesIO()
    _upright_rgb(image).save(stream, format)
    return _url(stream.getvalue(), format)


def thumbnail(url: str) -> str:
    """A small JPEG of the image in a `data:` URL, as another such URL."""
    image = decoded(url)
    image.thumbnail(_THUMBNAIL)
    return encoded(image, "JPEG")


def _is_data(text: str) -> bool:
    return text.lstrip()[:5].lower() == "data:"


def _url(data: bytes, format: str | None) -> str:
    return f"data:image/{str(format).lower()};base64,{base64.b64encode(data).decode()}"


def _bytes(source: Any) -> bytes:
    if isinstance(source, str) and _is_data(source):
        return base64.b64decode(source.partition(",")[2])
    if not isinstance(source, bytes):
        raise QuantcheckError("must be a path, a data: URL, bytes or a Pillow image.")
    return source


def _read(text: str, folders: Folders) -> bytes:
    if text.lower().startswith("file://"):
        text = unquote(urlsplit(text).path)
    elif "://" in text:
        raise QuantcheckError("is remote, and is not fetched. Download it, and give its path.")
    if not folders:
        raise QuantcheckError("is a path, and rows from the Hub may name no file here.")
    # A file that was written on Windows has its paths with backslashes.
    spellings = [Path(spelling).expanduser() for spelling in (text, text.replace("\\", "/"))]
    for path in (folder / spelling for folder in folders for spelling in spellings):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(MOST_BYTES + 1)
    looked = "" if spellings[0].is_absolute() else f" in {' or '.join(map(str, folders))}"
    raise QuantcheckError(f"is missing: there is no such file{looked}.")


def _opened(data: bytes) -> "Image":
    from PIL import Image, UnidentifiedImageError

    if len(data) > MOST_BYTES:
        raise QuantcheckError(f"is over {MOST_BYTES // MB} MB, which is the limit. Shrink it.")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _within_pixel_limit(Image.open(io.BytesIO(data), formats=_FORMATS))
            image.load()
    except UnidentifiedImageError:
        raise QuantcheckError(f"is damaged, or not one of {', '.join(_FORMATS)}.") from None
    return image


def _within_pixel_limit(image: "Image") -> "Image":
    if image.width * image.height > MOST_PIXELS:
        size = f"{image.width:,} by {image.height:,} pixels"
        raise QuantcheckError(f"is {size}, and the limit is {MOST_PIXELS:,} in all. Shrink it.")
    return image


def _upright_rgb(image: "Image") -> "Image":
    """The image upright, in RGB and with no metadata, so that nothing rotates it a second time."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image
