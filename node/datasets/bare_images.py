"""A copy of an image with its pixels alone. Metadata can name a patient, a day or a place.

A JPEG keeps its compressed pixels, since encoding them again would change them. Any other image is decoded, and saved
upright and without loss.
"""

import io
import re
import warnings
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from fedmq.shared.data import images

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")

# The markers of JPEG. Inside compressed pixels, 0xFF is followed only by 0 or by the number of a restart.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_START, _END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _JFIF, _EXIF, _ADOBE = 0xDA, 0xE0, 0xE1, 0xEE
_FOR_DECODING = range(0xC0, 0xE0)  # frames, tables and scans
_PLAIN_JFIF = b"JFIF\0\1\1\0\0\1\0\1\0\0"
_ADOBE_BYTES = 12


def copy(source: Path, pixel_range: tuple[float, float] | None, target: Path) -> None:
    target.write_bytes(_bare(source.read_bytes(), pixel_range))


def copy_if_readable(source: Path, pixel_range: tuple[float, float] | None, target: Path) -> None:
    """Or else leave an empty file. Format 1 accepted images that no plan could read, and its homes must open."""
    content, bare = source.read_bytes(), b""
    with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        bare = _bare(content, pixel_range)
    target.write_bytes(bare)


def _bare(content: bytes, pixel_range: tuple[float, float] | None) -> bytes:
    with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content)) as image:
        return _bare_jpeg(content, image) if image.format in ("JPEG", "MPO") else _encoded(image, pixel_range)


def _encoded(image: Image.Image, pixel_range: tuple[float, float] | None) -> bytes:
    is_deep = images.is_deep(image)
    if is_deep and images.depth(image) < 16 and not pixel_range:  # Pillow cannot write 12 bits.
        bare, tags = Image.fromarray(images.scaled(image, 1, None)[0]), {}
    else:
        bare = ImageOps.exif_transpose(image)
        tags = {images.PHOTOMETRIC: images.WHITE_IS_ZERO} if is_deep and images.is_inverted(image) else {}
    bare.info, file = {}, io.BytesIO()
    if image.format != "TIFF" and bare.mode in _PNG_MODES:
        bare.save(file, "PNG", compress_level=3)
    else:
        bare.save(file, "TIFF", tiffinfo=tags, compression="raw")
    return file.getvalue()


def _bare_jpeg(content: bytes, image: Image.Image) -> bytes:
    """Up to the end of the first picture, after which a camera may add a preview."""
    kept = [_START]
    if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = int(orientation)
        kept.append(_segment(_EXIF, exif.tobytes()))
    marker = _MARKER.search(content)
    while marker and marker[0] != _END:
        kind, start = marker[0][1], marker.end()
        end = start + int.from_bytes(content[start : start + 2])
        body, marker = content[start + 2 : end], _MARKER.search(content, end)
        if kind in _FOR_DECODING:
            kept.append(_segment(kind, body))
        elif kind == _JFIF and body.startswith(b"JFIF\0"):  # This and Adobe's say how colours are coded.
            kept.append(_segment(kind, _PLAIN_JFIF))
        elif kind == _ADOBE and body.startswith(b"Adobe"):
            kept.append(_segment(kind, body[:_ADOBE_BYTES]))
        if kind == _SCAN:
            kept.append(content[end : marker.start() if marker else None])
    return b"".join([*kept, _END if marker else b""])


def _segment(kind: int, body: bytes) -> bytes:
    return bytes([0xFF, kind]) + (len(body) + 2).to_bytes(2) + body
