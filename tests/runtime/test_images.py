import io
import os
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from offramp.errors import ImageError
from offramp.images import reading as images
from offramp.images.framing import Framing
from offramp.images.reading import count_pixels, is_image_file, read_image

pillow_heif.register_heif_opener()  # to write HEIF files

RED, GREEN, BLUE, WHITE, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255,) * 3, (0,) * 3
CORNERS = np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8)
PICTURE = CORNERS.repeat(32, axis=0).repeat(48, axis=1)
NOISE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)


def encode(image, format="PNG", **options):
    stream = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream, format, **options)
    return stream.getvalue()


def assert_is_picture(pixels, shape=(64, 96)):
    assert pixels.shape == (*shape, 3)
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous
    height, width = shape
    assert_allclose(pixels[height // 4 :: height // 2, width // 4 :: width // 2], CORNERS, atol=8)


def png_claiming(width, height):
    data = encode(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def orientation_tag(value):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif.tobytes()


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *[(format, "RGB", {}) for format in images.FORMATS],
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("TIFF", "CMYK", {"compression": "tiff_lzw"}),
        ("PNG", "P", {}),
        ("PNG", "RGBA", {}),
    ],
)
def test_formats_are_read_whatever_the_extension(tmp_path, format, mode, options):
    path = tmp_path / "picture.DAT"
    path.write_bytes(encode(Image.fromarray(PICTURE).convert(mode), format, **options))
    assert is_image_file(path)
    assert_is_picture(read_image(path, None))
    assert_is_picture(read_image(path, (16, 24)), (16, 24))


def test_every_kind_of_source_gives_pillows_bicubic_pixels(tmp_path):
    path = tmp_path / "noise.png"
    path.write_bytes(encode(NOISE))
    expected = Image.fromarray(NOISE).resize((20, 30), Image.Resampling.BICUBIC)
    for source in (path, str(path), path.read_bytes(), Image.open(path), NOISE):
        assert_array_equal(read_image(source, (30, 20)), expected)


def test_grey_fills_three_channels():
    assert_array_equal(read_image(encode(NOISE[..., 0]), None), NOISE[..., [0, 0, 0]])


def test_an_animation_gives_its_first_frame():
    later = [Image.new("RGB", (96, 64))]
    assert_is_picture(read_image(encode(PICTURE, "GIF", save_all=True, append_images=later), None))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    {
        1: PICTURE,
        2: PICTURE[:, ::-1],
        3: PICTURE[::-1, ::-1],
        4: PICTURE[::-1],
        5: PICTURE.swapaxes(0, 1),
        6: np.rot90(PICTURE),
        7: PICTURE[::-1, ::-1].swapaxes(0, 1),
        8: np.rot90(PICTURE, -1),
    }.items(),
)
def test_pictures_are_turned_upright(format, orientation, stored):
    data = encode(stored, format, exif=orientation_tag(orientation))
    assert_is_picture(read_image(data, None))
    assert_is_picture(read_image(data, (8, 12), "pad"), (8, 12))


def test_damaged_metadata_is_ignored():
    assert_is_picture(read_image(encode(PICTURE, exif=b"nonsense", icc_profile=b"bad"), None))


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    assert_is_picture(read_image(encode(PICTURE[..., ::-1], icc_profile=swapped), None))


def test_the_callers_image_is_left_alone():
    data = encode(np.rot90(PICTURE), "JPEG", exif=orientation_tag(6))
    image = Image.open(io.BytesIO(data))
    assert_is_picture(read_image(image, (8, 12)), (8, 12))
    assert_array_equal(image, Image.open(io.BytesIO(data)))
    assert image.getexif()[ExifTags.Base.Orientation] == 6


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize(("format", "dtype"), [("PNG", "<u2"), ("TIFF", ">u2"), ("TIFF", "i4")])
def test_deep_grey_is_scaled(bits, format, dtype):
    ramp = np.linspace(0, 2**bits - 1, 256).round().astype(dtype)[None]
    assert_array_equal(read_image(encode(ramp, format), None)[0, :, 0], np.arange(256))


@pytest.mark.parametrize("peak", [1024, 2500, 4095])
def test_frames_of_one_sensor_keep_their_brightness(peak):
    frame = np.array([[819, peak]], np.uint16)
    assert read_image(encode(frame), None)[0, 0, 0] == 51


@pytest.mark.parametrize("white", [1, 255, 4095, 1e6])
def test_floating_point_grey_is_scaled(white):
    values = np.array([[np.nan, -1, 0.2, 1]], np.float32) * white
    assert read_image(encode(values, "TIFF"), None)[0, :, 0].tolist() == [0, 0, 51, 255]


@pytest.mark.parametrize("hidden", [RED, BLACK])
def test_transparency_is_laid_on_white(hidden):
    pixels = np.array([[(*hidden, 0), (*BLUE, 255), (*BLACK, 51)]], np.uint8)
    assert_array_equal(read_image(encode(pixels), None), [[WHITE, BLUE, (204, 204, 204)]])


@pytest.mark.parametrize("mode", ["P", "L", "I;16", "RGB"])
def test_a_transparent_colour_is_laid_on_white(mode):
    data = encode(Image.new(mode, (2, 2)), transparency=BLACK if mode == "RGB" else 0)
    assert (read_image(data, None) == 255).all()


def test_shrinking_is_antialiased():
    board = (np.indices((600, 1000)).sum(axis=0) % 2 * 255).astype(np.uint8)
    assert_allclose(read_image(encode(board), (224, 224)), 127.5, atol=2)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_crop_keeps_the_centre_and_pad_adds_black(axes):
    assert_array_equal(
        read_image(NOISE.transpose(axes), (40, 40), "crop").transpose(axes), NOISE[:, 10:50]
    )
    padded = read_image(NOISE.transpose(axes), (60, 60), "pad").transpose(axes)
    assert_array_equal(padded, np.pad(NOISE, [(10, 10), (0, 0), (0, 0)]))


@pytest.mark.parametrize(("fit", "red_rows"), [("squash", 8), ("crop", 8), ("pad", 1)])
def test_a_sliver_still_fits(fit, red_rows):
    pixels = read_image(Image.new("RGB", (500, 1), RED), (8, 8), fit)
    assert (pixels == RED).all(axis=(1, 2)).sum() == red_rows


@pytest.mark.parametrize("fit", ["squash", "crop", "pad"])
@pytest.mark.parametrize("size", [(200_000, 1), (1, 200_000)])
def test_a_sliver_is_never_enlarged_along_its_whole_length(fit, size, monkeypatch):
    areas, resize = [], Image.Image.resize

    def noting(image, wanted, *rest):
        areas.append(wanted[0] * wanted[1])
        return resize(image, wanted, *rest)

    monkeypatch.setattr(Image.Image, "resize", noting)
    pixels = read_image(Image.new("RGB", size, RED), (224, 224), Framing(fit, None, "fast"))
    assert (pixels == RED).all(axis=2).any() and max(areas) <= 224 * 224 * 50


def test_a_large_jpeg_is_decoded_at_a_smaller_scale(monkeypatch):
    monkeypatch.setattr(images, "render", lambda image, *_: image.size)
    assert read_image(encode(Image.new("RGB", (400, 320)), "JPEG"), (32, 32)) == (100, 80)


def test_an_array_of_the_right_size_is_not_copied():
    assert read_image(NOISE, (40, 60)) is NOISE
    assert read_image(NOISE[..., ::-1], (40, 60)).flags.c_contiguous


def test_threads_agree():
    files = [encode(NOISE, format) for format in images.FORMATS] * 4
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda data: read_image(data, (16, 16)), files))
    assert_array_equal(together, [read_image(data, (16, 16)) for data in files])


@pytest.mark.parametrize(
    "source", [NOISE / 255, NOISE[..., :2], NOISE.astype(int), NOISE[None], NOISE[:0], None]
)
def test_a_wrong_array_or_type_is_told_what_is_expected(source):
    with pytest.raises(ImageError, match=r"expected .* array.*, got"):
        read_image(source, (8, 8))


@pytest.mark.parametrize(
    ("data", "cause"),
    {
        "empty": (b"", "empty"),
        "text": (b"<html>Not found</html>", "none of JPEG"),
        "eps": (encode(PICTURE, "EPS"), "none of JPEG"),
        "short jpeg": (encode(NOISE, "JPEG")[:-200], "truncated"),
        "short png": (encode(NOISE)[:-200], "truncated"),
        "over our limit": (png_claiming(13_300, 13_300), "175 megapixels"),
        "over pillow's": (png_claiming(60_000, 60_000), "175 megapixels"),
        "too long": (png_claiming(1, 2_000_000), "1,000,000 pixels a side"),
    }.values(),
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")  # pytest drops ours
def test_an_unreadable_file_names_its_cause(data, cause):
    with pytest.raises(ImageError, match=cause):
        read_image(data, (8, 8))


@pytest.mark.parametrize("read", [count_pixels, lambda path: read_image(path, None)])
def test_paths_that_are_no_usable_file(tmp_path, read):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(images.MAX_FILE_BYTES + 1)
    causes = {"gone": "No such file", ".": "folder", "pipe": "pipe", "huge": "limit of 1024 MiB"}
    for name, cause in causes.items():
        with pytest.raises(ImageError, match=cause) as caught:
            read(tmp_path / name)
        assert str(tmp_path) not in str(caught.value)


def test_heif_is_loaded_when_first_needed():
    script = """
import sys
from offramp.images.reading import read_image
print("pillow_heif" in sys.modules, read_image(sys.stdin.buffer.read(), None).shape)
"""
    output = subprocess.check_output([sys.executable, "-c", script], input=encode(PICTURE, "HEIF"))
    assert output.strip() == b"False (64, 96, 3)"


def test_100_megapixels_are_read_quietly_and_the_host_is_still_warned(tmp_path):
    path = tmp_path / "large.jpg"
    Image.new("L", (10_000, 10_000), 90).save(path)
    script = """
import sys
from PIL import Image
from offramp.images.reading import read_image
print(read_image(sys.argv[1], (8, 8)).mean(), file=sys.stderr)
Image.open(sys.argv[1])
"""
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert result.stderr.startswith("90.0\n")
    assert "DecompressionBombWarning" in result.stderr


class Tensor:
    """As PyTorch's, it is no array but gives one."""

    def __array__(self, dtype=None, copy=None):
        return NOISE.transpose(2, 0, 1)


def test_whatever_numpy_can_view_is_read():
    opaque = np.dstack([NOISE, np.full(NOISE.shape[:2], 255, np.uint8)])
    for source in (Tensor(), memoryview(NOISE), opaque, NOISE.astype(np.uint16) * 257):
        assert_array_equal(read_image(source, None), NOISE)
    assert_array_equal(read_image(opaque[..., [2, 1, 0, 3]], None, bgr=True), NOISE)
    for grey in (NOISE[..., 0], NOISE[..., :1], NOISE[..., 0].astype(">u2") * 4):
        assert_allclose(read_image(grey, None, white=1020), NOISE[..., [0, 0, 0]], atol=0)


def test_a_png_may_have_megabytes_of_xmp():
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "<rdf:li>history</rdf:li>" * 200_000, zip=True)
    assert_is_picture(read_image(encode(PICTURE, pnginfo=info), None))


def test_without_its_extra_heif_gets_the_install_line(monkeypatch):
    heic = encode(PICTURE, "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"pip install '.\[heif\]'"):
        read_image(heic, None)
    with pytest.raises(ImageError, match="damaged"):
        read_image(b"no picture at all", None)


FAST = Framing(interpolation="fast")


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "CMYK", "P"])
@pytest.mark.parametrize("size", [(300, 200), (37, 501), (1, 1), (96, 7), (2000, 1)])
@pytest.mark.parametrize("fit", ["squash", "crop", "pad"])
def test_the_fast_filter_is_the_same_without_its_library(mode, size, fit, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    image, framing = Image.fromarray(noise).convert(mode), FAST._replace(fit=fit)
    with_library = read_image(image, (64, 96), framing)
    monkeypatch.setattr("offramp.images.filters._HAS_SIMD_RESIZER", False)
    difference = np.abs(with_library - read_image(image, (64, 96), framing).astype(int))
    assert difference.max() <= 2 and difference.mean() < 0.05


@pytest.mark.parametrize(
    ("size", "wanted"), [((1, 70), (8, 9)), ((7, 300), (8, 9)), ((1, 700), (224, 225))]
)
def test_an_enlarged_crop_may_start_at_the_centre_of_a_pixel(size, wanted):
    """The resizer's library would crash the process."""
    noise = np.random.default_rng(0).integers(64, 192, (*size, 3), np.uint8)
    fast = read_image(noise, wanted, FAST._replace(fit="crop"))
    assert np.abs(fast - read_image(noise, wanted, Framing("crop")).astype(int)).max() <= 1


@pytest.mark.parametrize("height", [200, 2100])
def test_the_fast_filter_is_bicubic_with_the_height_first(height):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, 300, 3), np.uint8))
    expected = image.resize((300, 224)).resize((224, 224))
    assert np.mean(read_image(image, (224, 224), FAST) == np.asarray(expected)) > 0.98
