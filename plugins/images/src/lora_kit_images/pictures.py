"""The images that this process has read, by their content. Every model shares them."""

import base64
import hashlib
import io
import os
import stat
import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from reprlib import repr as brief

import numpy as np
from PIL import Image, ImageOps

from lora_kit.readers import Row, RowError
from lora_kit_images.spill import Spill

MOST_BYTES, MOST_PIXELS = 50 << 20, 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow knows more, and runs other programs for some
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


class ImageError(Exception):
    """Its text goes on from the name of the field that has the image."""


@dataclass(eq=False, repr=False)
class Picture:
    """It stands in a row for an image that the row held in memory."""

    digest: bytes
    size: tuple[int, int]  # upright
    read: Callable[[], bytes]
    is_kept: bool  # until the process ends. A guest's lives in memory, for as long as something holds it

    @property
    def key(self) -> int:
        return _key(self.digest)

    def open(self) -> Image.Image:
        return _decoded(self.read())

    def __repr__(self) -> str:
        return f"<Picture {self.key:012x}>"

    def __deepcopy__(self, _: object) -> Image.Image:
        """A reward function gets copies of a row's values, and expects an image."""
        return self.open()


_known = weakref.WeakValueDictionary[int, Picture]()
_kept: set[Picture] = set()
_spill, _lock = Spill(), threading.Lock()


def find(key: int) -> Picture:
    if not (picture := _known.get(key)):
        raise RowError(f"This process has not read the image {key:012x}. Give the image itself, not its mark or ids.")
    return picture


def add(given: object, row: Row) -> Picture:
    """From a PIL image, a file's bytes, its path, a data URL, or the `bytes` and `path` that Arrow has."""
    data = _file_bytes(given, row)
    digest = hashlib.sha256(data).digest()  # which a stranger cannot match to someone else's, to get their cached keys
    if not (picture := _known.get(_key(digest))):
        size, is_kept = _decoded(data).size, row.guest is None
        picture = Picture(digest, size, _spill.put(data) if is_kept else lambda: data, is_kept)
        with _lock:
            picture = _known.setdefault(picture.key, picture)
    if picture.digest != digest:
        raise ImageError("has an image whose hash another one shares. Save it again, to change its bytes.")
    (_kept.add if row.guest is None else row.guest.append)(picture)
    return picture


def _key(digest: bytes) -> int:
    return int.from_bytes(digest[:6])


def content(given: object) -> object:
    """Arrow has an image as its `bytes` or its `path`."""
    return given.get("bytes") or given.get("path") or given if isinstance(given, dict) else given


def is_in_memory(given: object) -> bool:
    return isinstance(content(given), bytes | Image.Image)


def _file_bytes(given: object, row: Row) -> bytes:
    if isinstance(given := content(given), Picture):
        given = given.read()
    elif isinstance(given, Image.Image):
        given = _as_file(given)
    elif isinstance(given, str) and given[:5].lower() == "data:":
        given = _from_data_url(given)
    elif row.guest is not None:
        raise ImageError("has an image that is no data URL. Nothing is fetched: send it as data:image/png;base64,...")
    elif isinstance(given, str) and given.lower().startswith(("http://", "https://")):
        raise ImageError(f"has the URL {brief(given)}, and nothing is fetched. Download the image, and give its path.")
    elif isinstance(given, str | Path):
        given = _from_file(row.folder / os.path.expanduser(str(given).removeprefix("file://")))  # noqa: PTH111 - Path raises
    if not isinstance(given, bytes):
        raise ImageError(f"has {brief(given)} for an image. Give a path, a data URL, a file's bytes or a PIL image.")
    _check_bytes(len(given))
    return given


def _from_data_url(url: str) -> bytes:
    header, _, encoded = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        pass
    raise ImageError("has a data URL that is not valid base64. Write it as data:image/png;base64,...")


def _from_file(path: Path) -> bytes:
    try:
        if not stat.S_ISREG((facts := path.stat()).st_mode):
            raise ImageError(f"names {str(path)[:200]!r}, which is not a file. Give an image's path.")
        _check_bytes(facts.st_size)
        return path.read_bytes()
    except OSError as error:
        problem = f"names the image {str(path)[:200]!r}, which cannot be read ({error.strerror})"
        advice = "A path counts from the data file's folder, and --ignore-columns leaves out a column of other things."
        raise ImageError(f"{problem}. {advice}") from None


def _as_file(image: Image.Image) -> bytes:
    """Without loss, and the same each time."""
    upright, file = _upright(lambda: image), io.BytesIO()
    try:
        (upright if upright.mode in _PNG_MODES else upright.convert("RGB")).save(file, "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise ImageError(f"has an image that cannot be stored ({error}). Give it pixels in RGB.") from None
    return file.getvalue()


def _decoded(data: bytes) -> Image.Image:
    return _upright(lambda: Image.open(io.BytesIO(data), formats=_FORMATS))


def _upright(opened: Callable[[], Image.Image]) -> Image.Image:
    too_large = ImageError(f"has an image over the limit of {MOST_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = opened()
        if image.width * image.height > MOST_PIXELS:
            raise too_large
        image = ImageOps.exif_transpose(image)  # which also decodes it all
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise ImageError(f"has an image that is damaged, or none of {', '.join(_FORMATS)}. Save it as one.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageError(f"has a damaged image ({error}). Copy or save it again.") from None
    if image.mode.startswith("I;16"):  # converting would make all but the darkest pixels white
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ImageError("has an image of 32-bit numbers, whose range is unknown. Save it with 8 bits a channel.")
    return image


def _check_bytes(size: int) -> None:
    if size > MOST_BYTES:
        raise ImageError(f"has an image over the limit of {MOST_BYTES >> 20} MiB. Scale it down.")
