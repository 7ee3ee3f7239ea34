import io
import json
import struct
import zlib

import grpc
import numpy as np
import pi_heif
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from slotstream.errors import SlotstreamError
from slotstream.gateway.media import image as image_module
from slotstream.gateway.media.image import ImageReader, configure_pillow
from tests.support.media import PHOTO, SPEECH, image_bytes, mux, photo

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.*")

SIZE = 384
BICUBIC = Image.Resampling.BICUBIC


def read(data, max_pixels=250_000_000, warn=pytest.fail):
    configure_pillow(max_pixels)
    reader = ImageReader(io.BytesIO(data), SIZE, BICUBIC, max_pixels)
    pixels = reader.read()
    for warning in reader.warnings:
        warn(warning)
    return pixels


def shown(image):
    return np.asarray(image.convert("RGB").resize((SIZE, SIZE), BICUBIC))


def difference(pixels, image):
    return np.abs(pixels.astype(int) - shown(image)).mean()


def refusal(data, **options):
    with pytest.raises(SlotstreamError) as raised:
        read(data, **options)
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT
    return raised.value.message


def exif(orientation):
    block = Image.Exif()
    block[ExifTags.Base.Make] = "A maker of cameras"
    block[ExifTags.Base.Orientation] = orientation
    return block.tobytes()


def test_ordinary_photographs_give_the_pixels_that_transformers_gives():
    from transformers import BlipImageProcessorPil

    processor = BlipImageProcessorPil(do_rescale=False, do_normalize=False)
    phone = image_bytes(photo().resize((4032, 3024), Image.Resampling.NEAREST), "JPEG")
    for data in PHOTO.read_bytes(), phone, image_bytes(photo().convert("L").reduce(4)):
        expected = processor(Image.open(io.BytesIO(data))).pixel_values[0]
        assert np.array_equal(read(data).transpose(2, 0, 1), expected)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF", "AVIF", "TIFF", "BMP", "JPEG2000", "PPM"])
def test_any_usual_format(format):
    small = photo().reduce(2)
    assert difference(read(image_bytes(small, format)), small) < 4


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr"])
def test_any_colour_mode(mode):
    image = photo().convert(mode)
    assert difference(read(image_bytes(image, "JPEG" if mode == "YCbCr" else "TIFF")), image) < 4


def test_cmyk_jpeg_also_with_a_broken_profile():
    for profile in None, b"not a profile":
        data = image_bytes(photo().convert("CMYK"), "JPEG", icc_profile=profile)
        assert difference(read(data), photo()) < 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation(orientation):
    data = image_bytes(photo(), "JPEG", exif=exif(orientation))
    assert np.array_equal(read(data), shown(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))))


@pytest.mark.parametrize("format", ["PNG", "WEBP", "AVIF", "TIFF"])
def test_orientation_is_applied_once_in_other_formats(format):
    small = photo().reduce(2)
    data = image_bytes(small.transpose(Image.Transpose.ROTATE_90), format, exif=exif(6))
    assert difference(read(data), small) < 4


def test_orientation_survives_a_spoiled_entry_before_it():
    block = bytearray(exif(6))
    make = block.index(b"\x01\x0f\0\x02")
    block[make + 4 : make + 12] = b"\x7f\xff\xff\xff" * 2  # its length, and where it is
    data = image_bytes(photo().transpose(Image.Transpose.ROTATE_90), "JPEG", exif=bytes(block))
    assert difference(read(data), photo()) < 4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("block", [b"MM", b"garbage" * 9, b"MM\0*\xff\xff\xff\xff", exif(99)[6:]])
def test_an_unreadable_exif_block_is_ignored(block, format):
    small = photo().reduce(2)
    assert difference(read(image_bytes(small, format, exif=b"Exif\0\0" + block)), small) < 4


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP")],
)
def test_a_dark_shape_on_transparency_is_shown_on_white(mode, format):
    image = Image.new("RGBA", (90, 90), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (30, 30, 60, 60))
    pixels = read(image_bytes(image.convert(mode), format))
    assert pixels[10, 10].tolist() == [255] * 3
    assert pixels[SIZE // 2, SIZE // 2].max() < 5


@pytest.mark.parametrize(
    ("dtype", "white", "format"),
    [
        ("<u2", 65_535, "PNG"),
        (">u2", 65_535, "TIFF"),
        ("<u2", 4_095, "TIFF"),
        ("<i4", 65_535, "TIFF"),
        ("<f4", 1, "TIFF"),
    ],
)
def test_deep_grey_keeps_its_tones(dtype, white, format):
    grey = photo().convert("L")
    deep = Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype))
    assert difference(read(image_bytes(deep, format)), grey) < 0.1


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_of_several_pictures_the_first_is_taken(format):
    first = photo().reduce(4)
    data = image_bytes(first, format, save_all=True, append_images=[ImageOps.invert(first)])
    assert difference(read(data), first) < 6


def test_a_png_with_megabytes_of_text():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 3_000_000, zip=True)
    assert difference(read(image_bytes(photo(), pnginfo=text)), photo()) == 0


@pytest.mark.parametrize(
    ("format", "options"), [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("GIF", {})]
)
def test_a_picture_that_ends_early_shows_what_it_has_with_a_warning(format, options):
    data, warnings = image_bytes(photo(), format, **options), []
    pixels = read(data[: len(data) * 4 // 5], warn=warnings.append)
    assert np.abs(pixels.astype(int) - shown(photo()))[: SIZE // 2].mean() < 4
    assert len(warnings) == 1


def test_a_png_that_is_spoiled_in_the_middle_gives_a_warning():
    data, warnings = bytearray(image_bytes(photo())), []
    data[200_000:200_100] = bytes(100)
    read(data, warn=warnings.append)
    assert "damaged" in warnings[0]


def test_a_200_megapixel_jpeg_is_never_decoded_in_full(monkeypatch):
    grey = photo().convert("L")
    data = image_bytes(grey.resize((16_320, 12_240), Image.Resampling.NEAREST), "JPEG")
    sizes, allocate = [], Image.core.new
    monkeypatch.setattr(Image.core, "new", lambda m, size: sizes.append(size) or allocate(m, size))
    pixels = read(data)
    assert max(sizes) == (16_320 // 4, 12_240 // 4)
    assert difference(pixels, grey) < 2


def test_other_huge_images_are_shrunk_in_strips(monkeypatch):
    monkeypatch.setattr(image_module, "_ORDINARY_PIXELS", 1_000_000)
    image = photo().resize((3_101, 3_203), Image.Resampling.NEAREST)
    assert difference(read(image_bytes(image.convert("RGBA"), "TIFF")), image) < 1


def test_transparency_is_flattened_in_strips_to_the_same_pixels(monkeypatch):
    image = photo().convert("RGBA")
    image.putalpha(photo().convert("L"))
    whole = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    heights, composite = [], Image.alpha_composite
    monkeypatch.setattr(image_module, "_STRIP_PIXELS", 150 * image.width)
    monkeypatch.setattr(
        Image, "alpha_composite", lambda a, b: heights.append(b.height) or composite(a, b)
    )
    assert difference(read(image_bytes(image)), whole) == 0
    assert heights == [150, 150, 100]


@pytest.mark.parametrize("side", [16_000, 20_000, 2_000_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(image_bytes(Image.new("1", (1, 1))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    assert "the limit (max_image_pixels) is 250,000,000" in refusal(data)


def test_the_limit_is_exact():
    assert read(PHOTO.read_bytes(), max_pixels=600 * 400).shape == (SIZE, SIZE, 3)
    assert "600 x 400" in refusal(PHOTO.read_bytes(), max_pixels=600 * 400 - 1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (bytes, "the file is empty"),
        (lambda: b"https://example.com/photo.jpg", "the file is text"),
        (SPEECH.read_bytes, "an audio or video recording"),
        (lambda: mux("mp4", [], video=(0, 1)), "an MP4 or QuickTime recording"),
        (lambda: image_bytes(photo(), "EPS"), "send JPEG, PNG"),
        (lambda: image_bytes(photo(), "PDF"), "a PDF document"),
        (lambda: b'<?xml version="1.0"?>\n<svg><image href="photo.jpg"/></svg>', "an SVG drawing"),
        (lambda: PHOTO.read_bytes()[:100], "damaged or cut short"),
        (lambda: image_bytes(photo())[:60], "shows nothing"),
    ],
)
def test_what_is_not_an_image_is_refused_with_the_cause(make, cause):
    assert cause in refusal(make())


def test_every_real_image_is_read(eval_data):
    folder = eval_data / "formats"
    entries = map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())
    names = [entry["file"] for entry in entries if entry["kind"] == "image"]
    assert names
    for name in names:
        assert read((folder / name).read_bytes()).std() > 3, name


def test_a_heic_is_upright_and_half_of_one_gives_a_warning(eval_data):
    data, warnings = (eval_data / "formats" / "photo.heic").read_bytes(), []
    assert difference(read(data), pi_heif.open_heif(data).to_pillow()) == 0
    read(data[: len(data) // 2], warn=warnings.append)
    assert "cut short" in warnings[0]


def test_where_pillow_is_left_alone_its_own_limit_is_named(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(SlotstreamError, match="MAX_IMAGE_PIXELS"):
        ImageReader(io.BytesIO(PHOTO.read_bytes()), SIZE, BICUBIC, 250_000_000)
