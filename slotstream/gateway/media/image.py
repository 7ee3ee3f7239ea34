"""A photograph as a person sees it in a viewer, on white, at the size that a model takes."""

import contextlib
import io
import math
import struct
import warnings
from collections.abc import Iterator
from typing import BinaryIO, cast

import numpy as np
import pi_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.media.upload import Upload

# Left to itself Pillow tries every format, and for EPS it runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "TIFF", "BMP", "ICO", "JPEG2000", "PPM")
# Up to this size an image is resized in one step, exactly as transformers does it.
_ORDINARY_PIXELS = 65_000_000
_STRIP_PIXELS = 4_000_000
_DAMAGED = "cannot read the image: it is damaged or cut short"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def configure_pillow(max_pixels: int) -> None:
    """Makes the settings that Pillow has only for a whole process. The library never calls it."""
    ImageFile.LOAD_TRUNCATED_IMAGES = True  # Like a browser, show what there is of a damaged file.
    # Pillow's own limit covers pictures nested in others, so it stays, but not below ours.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, max_pixels)
    warnings.simplefilter("error", Image.DecompressionBombWarning)


class ImageReader:
    """Reads the header at once. Of an animation or of several pages, it takes the first."""

    def __init__(self, file: BinaryIO, size: int, resample: int, max_pixels: int) -> None:
        self._upload = Upload(file)
        self._size, self._resample, self._max_pixels = size, resample, max_pixels
        self.warnings: list[str] = []
        with self._refusals():
            self._image = image = _open(self._upload)
            if image.width * image.height > max_pixels:
                raise _too_large(f"{image.width} x {image.height}", max_pixels)
            if image.width * image.height > _ORDINARY_PIXELS:
                image.draft(None, (4 * size, 4 * size))  # JPEG decodes at as little as an eighth.
        # What `read` may need: the codec's picture, Pillow's and ours, at 4 bytes a pixel.
        self.memory_bytes = 12 * image.width * image.height

    def read(self) -> NDArray[np.uint8]:
        """Returns RGB [size, size, 3]."""
        with self._refusals(), contextlib.closing(self._image):
            picture, damaged = _decode(self._image, self._upload, self._size)
            pixels = np.asarray(picture.resize((self._size, self._size), self._resample))
        if damaged:
            if (pixels == pixels[0, 0]).all():
                raise invalid(f"{_DAMAGED}, and shows nothing")
            self.warnings.append(
                "the image is damaged or cut short; the part that could be read was captioned"
            )
        return pixels

    def thumbnail(self) -> bytes:
        """In place of `read`: returns a JPEG that keeps its shape, and fits in size x size."""
        with self._refusals(), contextlib.closing(self._image):
            picture, _ = _decode(self._image, self._upload, self._size)
            picture.thumbnail((self._size, self._size), Image.Resampling(self._resample))
            picture.save(jpeg := io.BytesIO(), "JPEG", quality=90)
        return jpeg.getvalue()

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except SlotstreamError:
            raise
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            if (Image.MAX_IMAGE_PIXELS or 0) < self._max_pixels:
                raise invalid("the image is larger than PIL.Image.MAX_IMAGE_PIXELS") from error
            raise _too_large("too many", self._max_pixels) from error
        except UnidentifiedImageError as error:
            raise _unreadable(self._upload) from error
        except Exception as error:  # Pillow's plugins raise nearly every built-in type on bad data.
            raise invalid(f"{_DAMAGED} ({' '.join(str(error).split())})") from error


def _open(upload: Upload) -> Image.Image:
    try:
        return Image.open(cast(BinaryIO, upload), formats=_FORMATS)
    except UnidentifiedImageError:
        # Registering this plugin would change what the rest of the process can open.
        if pi_heif.is_supported(upload.peek(0, 12)):
            with contextlib.suppress(SyntaxError):
                return cast(Image.Image, pi_heif.HeifImageFile(upload.view()))
        raise


def _decode(image: Image.Image, upload: Upload, size: int) -> tuple[Image.Image, bool]:
    """Returns the upright RGB picture, and whether part of it is missing."""
    damaged = not _structure_holds(image, upload.view())
    if image.format == "HEIF":  # Its plugin would turn a failure into a black picture.
        image = pi_heif.open_heif(upload.view()).to_pillow()
    upload.read_past_end = False
    image.load()
    damaged |= upload.read_past_end and image.format != "JPEG2000"  # That one always does.
    turn, picture = _turn(image), _flatten_in_strips(image, size)
    if picture is not image:
        image.close()
    return (picture if turn is None else picture.transpose(turn)), damaged


def _structure_holds(image: Image.Image, upload: Upload) -> bool:
    """For the two formats whose decoders fill in what is missing without a sign."""
    if image.format == "PNG":
        try:
            Image.open(cast(BinaryIO, upload), formats=["PNG"]).verify()
        except (OSError, SyntaxError):
            return False
    if image.format == "HEIF":
        end = 0
        while (header := upload.peek(end, 16))[4:8].isalpha():
            size = int.from_bytes(header[:4])
            end += (int.from_bytes(header[8:]) if size == 1 else size) or upload.size - end
        return end <= upload.size
    return True


def _turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the block, which fails if any entry is spoiled.
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, OSError, struct.error):
        return None


def _white_level(image: Image.Image) -> float | None:
    """The value of white in a grey image of more than 8 bits."""
    if image.mode[0] not in "IF":
        return None
    brightest = max(float(np.nan_to_num(np.asarray(strip)).max()) for strip in _strips(image))
    # Instruments keep 8 to 12 bits in 16-bit files, which at the full range would be black.
    levels = (1, 255, 65_535) if image.mode == "F" else (255, 1_023, 4_095, 65_535)
    return next((level for level in levels if brightest <= level), brightest)


def _flatten(image: Image.Image, white: float | None) -> Image.Image:
    if white is not None:
        values = np.asarray(image)
        grey = np.nan_to_num(values * np.float32(255 / white)).clip(0, 255).round()
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey.astype(np.uint8)).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):  # Viewers, too, ignore a bad profile.
            screen = ImageCms.createProfile("sRGB")
            if shown := ImageCms.profileToProfile(
                image, io.BytesIO(profile), screen, outputMode="RGB"
            ):
                return shown
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def _flatten_in_strips(image: Image.Image, size: int) -> Image.Image:
    """Returns RGB, and makes no other whole copy. A huge image is shrunk on the way."""
    across = down = 1
    if image.width * image.height > _ORDINARY_PIXELS:
        across, down = (max(side // (4 * size), 1) for side in image.size)
    elif image.mode == "RGB" and not image.has_transparency_data:
        return image
    white, top = _white_level(image), 0
    picture = Image.new("RGB", (math.ceil(image.width / across), math.ceil(image.height / down)))
    for strip in _strips(image, down):
        picture.paste(_flatten(strip, white).reduce((across, down)), (0, top))
        top += strip.height // down
    return picture


def _strips(image: Image.Image, multiple: int = 1) -> Iterator[Image.Image]:
    rows = multiple * math.ceil(_STRIP_PIXELS / image.width / multiple)
    for top in range(0, image.height, rows):
        yield image.crop((0, top, image.width, min(top + rows, image.height)))


def _too_large(pixels: str, max_pixels: int) -> SlotstreamError:
    return invalid(f"the image has {pixels} pixels; the limit (max_image_pixels) is {max_pixels:,}")


def _unreadable(upload: Upload) -> SlotstreamError:
    kind = upload.kind()
    if kind == "an image":
        return invalid("cannot read the image: the file's header is damaged or cut short")
    return invalid(
        f"cannot read the image: the file is {kind or 'in no known format'}; "
        "send JPEG, PNG, WebP, GIF, AVIF, HEIC, TIFF or BMP"
    )
