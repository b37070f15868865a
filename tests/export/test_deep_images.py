"""Images of more than 8 bits, from their files to a model's answers."""

import io
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import offramp
import tiny
from offramp.errors import ImageError
from offramp.images import read_image
from offramp_export import export
from offramp_export.white import settle_white

COLOUR = np.random.default_rng(0).integers(0, 256, (40, 60, 3))
GREY = COLOUR[..., 0]


def png(values):
    """Pillow cannot write 16-bit colour."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    kind = 0 if values.ndim == 2 else {2: 4, 3: 2, 4: 6}[values.shape[2]]
    head = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, kind, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + head, b"IDAT" + rows, b"IEND"]))


def tiff(values, photometric, order="<", deflate=False):
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: values.shape[1], 257: len(values), 258: 16, 259: 8 if deflate else 1}
    tags |= {262: photometric, 273: 200, 277: values[0, 0].size, 278: len(values), 279: len(data)}
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    head += b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, x, 0) for tag, x in tags.items())
    return head.ljust(200, b"\0") + data


def deep(values, white):
    return np.round(values * (white / 255)).astype(np.uint16)


@pytest.mark.parametrize("white", [1023, 4095, 65535])
@pytest.mark.parametrize(
    "write",
    [png, lambda x: tiff(x, 2), lambda x: tiff(x, 2, ">"), lambda x: tiff(x, 2, ">", deflate=True)],
)
def test_colour_keeps_its_low_bits(white, write):
    assert_array_equal(read_image(write(deep(COLOUR, white)), None, white=white), COLOUR)


def test_colour_whose_low_bits_are_out_of_reach_is_refused():
    ppm = b"P6 60 40 65535\n" + deep(COLOUR, 4095).astype(">u2").tobytes()
    for source in (ppm, Image.open(io.BytesIO(png(deep(COLOUR, 4095))))):
        with pytest.raises(ImageError, match="top 8"):
            read_image(source, None, white=4095)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(("white", "black"), [(65535, 65535), (4095, 4095), (4095, 65535)])
def test_white_is_zero_is_no_negative(white, black, deflate):
    file = tiff(black - deep(GREY, white), 0, deflate=deflate)
    assert_array_equal(read_image(file, None, white=white)[..., 0], GREY)


def test_a_model_that_saw_no_deep_image_does_not_guess():
    assert_array_equal(read_image(png(deep(COLOUR, 65535)), None, white="unknown"), COLOUR)
    for values in (GREY, COLOUR):
        with pytest.raises(ImageError, match="--white"):
            read_image(png(deep(values, 4095)), None, white="unknown")


def test_white_is_settled_despite_hot_pixels_dark_frames_and_a_stray_file(tmp_path, caplog):
    frames = [deep(GREY, 4095)] * 60 + [deep(GREY, 100)] * 9 + [deep(GREY, 65535)]
    for number, frame in enumerate(frames):
        frame[0, 0] = 65535
        (tmp_path / f"{number}.png").write_bytes(png(frame))
    assert settle_white(list(tmp_path.iterdir()), 2) == 4095
    assert "1 of them clipped" in caplog.text and "9 of them nearly black" in caplog.text


@pytest.mark.parametrize(("given", "stored"), [(None, 4095), (5000, 5000)])
def test_a_model_reads_every_frame_with_its_own_white(backbone_file, tmp_path, given, stored):
    for path in list(tiny.write_pictures(tmp_path / "data", each=8).glob("*/*")):
        frame = deep(np.asarray(Image.open(path))[..., 0], 4095)
        path.write_bytes(png(frame))
    options = {"exits": "last", "precision": "fp32", "preprocess": "inception", "device": "cpu"}
    export(backbone_file, tmp_path / "data", tmp_path / "out", white=given, **options)
    model, hot = offramp.load(tmp_path / "out", "cpu"), frame.copy()
    hot[0, 0] = 65535
    assert model.recipe.white == stored
    assert model.predict(png(hot)).label == model.predict(frame).label == path.parent.name
    assert_allclose(model.recipe.read(png(frame // 16))[..., 0], frame / 16 * 255 / stored, atol=1)
