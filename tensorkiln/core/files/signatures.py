"""What a file is by its first bytes, for messages about one that is not what its name says."""

import re
from typing import NamedTuple

HEAD_BYTES = 1024
"""How much of a file `describe` needs."""


class Content(NamedTuple):
    name: str
    """Completes "this is ..."."""
    remedy: str = ""
    """A sentence that holds whatever kind of file was wanted, or "" where that matters."""


_AGAIN = "Copy or download it again."
# Each pattern is long enough that no ordinary sentence starts with it.
_SIGNATURES = {
    rb"\Z": Content("empty", _AGAIN),
    rb"\0+\Z": Content("all zeros", _AGAIN),
    rb"version https://git-lfs\.": Content("a Git LFS pointer", "Fetch it with `git lfs pull`."),
    rb"(?:[./]*\.git)?/annex/objects/": Content(
        "a git-annex pointer", "Fetch it with `git annex get`."
    ),
    rb"\s*(?i:<!doctype html|<html[\s>])": Content("a web page", "Download the raw file."),
    rb"PK\x03\x04": Content("a zip archive"),  # or a workbook, a .pt or an .npz
    rb"\x1f\x8b": Content("a gzip file", "Unpack it."),
    rb"\x28\xb5\x2f\xfd": Content("a zstd file", "Unpack it."),
    rb"\xfd7zXZ": Content("an xz file", "Unpack it."),
    rb"BZh[1-9]1AY&SY": Content("a bzip2 file", "Unpack it."),
    rb"7z\xbc\xaf\x27\x1c": Content("a 7z archive", "Unpack it."),
    rb"Rar!\x1a\x07": Content("a RAR archive", "Unpack it."),
    rb".{257}ustar(?:\x0000|  \0)": Content("a tar archive", "Unpack it."),
    rb"PAR1\x15": Content("a Parquet file"),
    rb"ARROW1\0\0": Content("an Arrow file"),
    rb"SQLite format 3\0": Content("an SQLite database"),
    rb"\xd0\xcf\x11\xe0": Content("an Office document"),
    rb"\{\\rtf": Content("rich text"),
    rb"%PDF-\d": Content("a PDF document"),
    rb"GGUF[\0-\x08]": Content("a GGUF file"),
    rb'.{4}\0{4}\{\s*["}]': Content("a safetensors file"),
    rb"\x80[\x02-\x05]": Content("a pickle"),
    rb"\x93NUMPY": Content("a NumPy array"),
    rb"\x89HDF\r\n": Content("an HDF5 file"),
    rb"\x89PNG\r\n": Content("a PNG image"),
    rb"\xff\xd8\xff": Content("a JPEG image"),
}
_ANY = re.compile(b"|".join(b"(%s)" % pattern for pattern in _SIGNATURES), re.DOTALL)
_CONTENTS = list(_SIGNATURES.values())


def describe(head: bytes) -> Content | None:
    """None where the first `HEAD_BYTES` of a file are nothing known, as for any plain text."""
    match = _ANY.match(head)
    return _CONTENTS[match.lastindex - 1] if match and match.lastindex else None
