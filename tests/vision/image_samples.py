"""Whole image files of many kinds, as bytes."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from tests.vision.helpers import noise

PHOTO = Image.fromarray(noise(48, 64)).resize((256, 192), Image.Resampling.BICUBIC)
OTHER = PHOTO.rotate(180)
FLAT = Image.new("RGB", (1500, 1100), "grey")


def saved(format, image=PHOTO, **options):
    file = io.BytesIO()
    image.copy().save(file, format, **options)
    return file.getvalue()


def animated(format, **options):
    return saved(format, save_all=True, append_images=[OTHER], **options)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def chunk(name, data, flip=0):
    checksum = zlib.crc32(name + data) ^ flip
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", checksum)


def segment(marker, data):
    return bytes([0xFF, marker]) + struct.pack(">H", len(data) + 2) + data


def inserted(data, position, extra):
    return data[:position] + extra + data[position:]


def patched(data, position, new):
    return data[:position] + new + data[position + len(new) :]


def interlaced_png(pixels):
    passes = [pixels[::8, ::8], pixels[::8, 4::8], pixels[4::8, ::4], pixels[::4, 2::4]]
    passes += [pixels[2::4, ::2], pixels[::2, 1::2], pixels[1::2]]
    rows = b"".join(b"\0" + row.tobytes() for part in passes for row in part if row.size)
    header = struct.pack(">2I5B", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 1)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return PNG[:8] + chunks


def run_length_bmp():
    rows = np.asarray(PHOTO.convert("L"))[::-1, ::4]
    data = b"".join(b"".join(bytes([4, level]) for level in row) + b"\0\0" for row in rows)
    plain = saved("BMP", PHOTO.convert("L"))
    start = int.from_bytes(plain[10:14], "little")
    return patched(plain[:start], 30, struct.pack("<II", 1, len(data) + 2)) + data + b"\0\x01"


def with_alpha():
    image = PHOTO.copy()
    image.putalpha(OTHER.convert("L"))
    return image


JPEG, PNG, GIF = saved("JPEG", quality=90), saved("PNG"), saved("GIF")
AFTER_IHDR = 33

COMPRESSED = {
    "baseline.jpg": JPEG,
    "progressive.jpg": saved("JPEG", quality=90, progressive=True),
    "restarts.jpg": saved("JPEG", quality=90, restart_marker_rows=1),
    "cmyk.jpg": saved("JPEG", PHOTO.convert("CMYK")),
    "plain.png": PNG,
    "interlaced.png": interlaced_png(np.asarray(PHOTO)),
    "lossy.webp": saved("WEBP", quality=90),
    "lossless.webp": saved("WEBP", lossless=True, method=0),
    "alpha.webp": saved("WEBP", with_alpha(), method=0),
    "plain.avif": saved("AVIF", speed=10),
    "alpha.avif": saved("AVIF", with_alpha(), speed=10),
    "plain.gif": GIF,
}
UNCHECKED = {
    "deflate.tif": saved("TIFF", compression="tiff_adobe_deflate"),
    "jpeg.tif": saved("TIFF", compression="jpeg", quality=90),
    "plain.bmp": saved("BMP"),
    "runs.bmp": run_length_bmp(),
    "plain.tif": saved("TIFF"),
    "big.tif": saved("TIFF", big_tiff=True),
    "lzw.tif": saved("TIFF", compression="tiff_lzw"),
    "packbits.tif": saved("TIFF", compression="packbits"),
}
"""Zeros among their pixels can be valid data."""
FLAT_IMAGES = {
    "flat.jpg": saved("JPEG", FLAT, optimize=True),
    "flat-progressive.jpg": saved("JPEG", FLAT, progressive=True),
    "flat.webp": saved("WEBP", FLAT),
    "flat-lossless.webp": saved("WEBP", FLAT, lossless=True, exif=exif(1) + bytes(200)),
    "flat.avif": saved("AVIF", FLAT, speed=10, xmp=bytes(200)),
    "flat.png": saved("PNG", FLAT, compress_level=1),
}
"""These hold long runs of zeros."""

_SCAN = JPEG.index(b"\xff\xda")
_TIFF = saved("TIFF", tiffinfo={0x8768: 1 << 30})
ODD = {
    "junk-exif.jpg": (JPEG, inserted(JPEG, 2, segment(0xE1, b"Exif\0\0junk"))),
    "cut-exif.jpg": (JPEG, inserted(JPEG, 2, segment(0xE1, exif(1)[:-9]))),
    "short-icc.jpg": (JPEG, inserted(JPEG, 2, segment(0xE2, b"ICC_PROFILE\0"))),
    "short-jfif.jpg": (JPEG, inserted(JPEG, 2, segment(0xE0, b"JFIF"))),
    "short-adobe.jpg": (JPEG, inserted(JPEG, 2, segment(0xEE, b"Adobe"))),
    "short-photoshop.jpg": (JPEG, inserted(JPEG, 2, segment(0xED, b"Photoshop 3.0\x008BIM\0\0"))),
    "junk-mpf.jpg": (JPEG, inserted(JPEG, 2, segment(0xE2, b"MPF\0junk"))),
    "thumbnail.jpg": (JPEG, inserted(JPEG, 2, segment(0xE1, exif(1) + saved("JPEG", OTHER)))),
    "large-metadata.jpg": (JPEG, inserted(JPEG, 2, segment(0xEB, bytes(65_000)) * 50)),
    "no-end-marker.jpg": (JPEG, JPEG[:-2]),
    "jfif-version.jpg": (JPEG, patched(JPEG, 11, b"\x03")),
    "stray-bytes.jpg": (JPEG, inserted(JPEG, _SCAN, b"stray bytes in the header")),
    "zero-scan-fields.jpg": (JPEG, patched(JPEG, _SCAN + 11, bytes(3))),
    "spare-bytes.jpg": (JPEG, inserted(JPEG, -2, b"abcdefg")),
    "zeros-before-end.jpg": (JPEG, inserted(JPEG, -2, bytes(500))),
    "fill-before-end.jpg": (JPEG, inserted(JPEG, -2, b"\xff" * 500)),
    "no-end-chunk.png": (PNG, PNG[:-12]),
    "text-checksum.png": (PNG, inserted(PNG, AFTER_IHDR, chunk(b"tEXt", b"a\0b", flip=1))),
    "exif-checksum.png": (PNG, inserted(PNG, AFTER_IHDR, chunk(b"eXIf", exif(1)[6:], flip=1))),
    "junk-icc.png": (PNG, inserted(PNG, AFTER_IHDR, chunk(b"iCCP", b"a\0\x07junk"))),
    "short-density.png": (PNG, inserted(PNG, AFTER_IHDR, chunk(b"pHYs", b"\0"))),
    "junk-text-last.png": (PNG, inserted(PNG, -12, chunk(b"zTXt", b"a\0\x07junk"))),
    "text-named-interlace.png": (PNG, inserted(PNG, AFTER_IHDR, chunk(b"tEXt", b"interlace\0no"))),
    "large-text.png": (
        PNG,
        inserted(PNG, AFTER_IHDR, chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(17 << 20), 1))),
    ),
    "junk-exif.webp": (saved("WEBP"), saved("WEBP", exif=b"junk", icc_profile=b"junk")),
    "lost-exif.tif": (_TIFF, _TIFF.replace(b"\x68\x87", b"\x69\x87", 1)),
    "no-closing-byte.gif": (GIF, GIF[:-1]),
    "stray-zero.gif": (GIF, inserted(GIF, -1, b"\0")),
}
"""A plain file, and one with the same pixels that a viewer shows without complaint."""
