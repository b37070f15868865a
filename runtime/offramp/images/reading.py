"""Turn a file, bytes, a PIL image or an array into the RGB pixels that a viewer shows."""

import io
import math
import os
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from offramp.errors import ImageError, ImageTooLarge
from offramp.extras import needs_extra
from offramp.images.arrays import as_pixels, is_array
from offramp.images.depth import Deep, White, deep_pixels
from offramp.images.framing import Fit, Framing
from offramp.images.pixels import render

type ImageSource = str | os.PathLike[str] | bytes | Image.Image | ArrayLike

MAX_FILE_BYTES = 2**30
MAX_PIXELS = 175_000_000  # just under Pillow's own limit, which is the host program's to set
MAX_SIDE = 1_000_000  # the resizing filter's memory grows with the side, however thin the image

# Photo editors leave megabytes of history in one chunk. The limit on all of them together stays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

# Naming the formats keeps out those that Pillow hands to another program (EPS). The commonest
# come first, as Pillow imports the rest of its plug-ins only when it gets past them.
FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "BMP": ".bmp",
    "GIF": ".gif",
    "PPM": ".pbm .pgm .ppm .pnm",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "HEIF": ".heic .heif .hif",
    "JPEG2000": ".jp2 .j2k",
}
SUFFIXES = frozenset(" ".join(FORMATS.values()).split())
_TOO_MANY_PIXELS = (
    f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels, or {MAX_SIDE:,} pixels "
    "a side; shrink it first"
)


def read_image(
    source: ImageSource, size: tuple[int, int] | None, fit: Fit | Framing = "squash",
    white: White = "guess", bgr: bool = False,
) -> NDArray[np.uint8]:  # fmt: skip
    """Return C-contiguous height × width × 3 RGB pixels, at `size` (height, width) if given.

    `white` is for pixels of more than 8 bits, and `bgr` for arrays. The result may be read-only, or
    `source` itself. Raises ImageError, without the path.
    """
    framing = Framing(fit) if isinstance(fit, str) else fit
    if is_array(source):
        pixels = as_pixels(source, bgr)
        if pixels.itemsize > 1:
            source = Deep(pixels.astype(np.float32)).eight_bit(white)
        elif pixels.shape == (*(size or pixels.shape[:2]), 3) and framing.keeps_all:
            return np.ascontiguousarray(pixels)
        else:
            source = Image.fromarray(pixels)
    with _decoding():
        if isinstance(source, Image.Image):
            _check_pixels(source)
            return render(source, size, framing, white)
        with _open_stream(source) as stream, _open_image(stream) as image:
            _check_pixels(image)
            if side := size and framing.least_decoded(size):
                image.draft(None, (side, side))  # on both axes, as the picture may yet be turned
            return render(image, size, framing, white, partial(_open_image, stream))


def read_deep(path: Path) -> Deep | None:
    """A file's values if it has more than 8 bits. Of any other, only the header is read."""
    with _decoding(), _open_stream(path) as stream, _open_image(stream) as image:
        _check_pixels(image)
        return deep_pixels(image, partial(_open_image, stream))


def count_pixels(source: str | os.PathLike[str] | bytes | NDArray[np.uint8]) -> int:
    """From the header alone."""
    if isinstance(source, np.ndarray):
        return math.prod(source.shape[:2])
    with _decoding(), _open_stream(source) as stream, _open_image(stream) as image:
        return image.width * image.height


def is_image_file(path: Path) -> bool:
    """Tell whether a file is meant as a picture, by its extension or else by its header."""
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        with _decoding(), _open_stream(path) as stream, _open_image(stream):
            return True
    except ImageError:
        return False


def _open_stream(source: object) -> IO[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        _check_bytes(len(source))
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise ImageError(f"expected a path, bytes, a PIL image or an array, got {kind}")
    path = Path(source)
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        os.scandir(path).close()  # if the folder is forbidden, that is the cause to report
        raise ImageError("this is a folder, not an image file")
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for its writer
        raise ImageError("this is a pipe or a device, not an image file")
    _check_bytes(status.st_size)
    return path.open("rb")


def _open_image(stream: IO[bytes]) -> Image.Image:
    with suppress(UnidentifiedImageError):
        return Image.open(stream, formats=[name for name in FORMATS if name != "HEIF"])
    stream.seek(4)
    if stream.read(4) != b"ftyp":  # how every HEIF file starts
        raise UnidentifiedImageError
    with needs_extra("heif", ImageError):
        import pillow_heif  # only now, as loading its codecs would slow every start

    pillow_heif.register_heif_opener()
    return Image.open(stream, formats=["HEIF"])


def _check_bytes(count: int) -> None:
    if count == 0:
        raise ImageError("the file is empty")
    if count > MAX_FILE_BYTES:
        raise ImageTooLarge(
            f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB; shrink it first"
        )


def _check_pixels(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise ImageTooLarge(_TOO_MANY_PIXELS)
    if 0 in image.size:
        raise ImageError("the image has no pixels")


@contextmanager
def _decoding() -> Iterator[None]:
    """Silence Pillow's warnings in this thread, and turn its failures into ImageError."""
    token = _is_decoding.set(True)
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"the file is damaged, or is none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise ImageTooLarge(_TOO_MANY_PIXELS) from error
    except Exception as error:  # Pillow's plug-ins raise nearly every type on a damaged file
        cause = " ".join(str(error).split()) or type(error).__name__
        message = getattr(error, "strerror", None) or f"cannot decode the image: {cause}"
        raise ImageError(message) from error
    finally:
        _is_decoding.reset(token)


_is_decoding = ContextVar("is_decoding", default=False)


class _MatchesWhileDecoding(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_decoding.get()


class _DecodingWarning(Warning, metaclass=_MatchesWhileDecoding):
    """Any warning raised inside `_decoding`: Pillow warns of odd metadata and of 90 megapixels.

    `catch_warnings` is not thread-safe, and a plain filter would hide the host program's warnings.
    """


warnings.simplefilter("ignore", _DecodingWarning)
