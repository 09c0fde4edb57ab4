"""What a name alone says about a file in a dataset's folder."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from typing import Literal

from tensorkiln.core.progress import log
from tensorkiln.core.ranks import rank

Kind = Literal["image", "video"]

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif")
# Listed in order to be refused by name, as a bad file is.
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl")
MEDIA_SUFFIXES = (*_IMAGE_SUFFIXES, *VIDEO_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
CAPTION_SUFFIXES = (".txt", ".caption")

_TABLE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".xlsx", ".gz")
_NO_DATA_SUFFIXES = (
    *(".md", ".rst", ".py", ".sh", ".ipynb", ".toml", ".yaml", ".yml", ".ini", ".log", ".lock"),
    *(".npz", ".npy", ".safetensors", ".pt", ".pth", ".ckpt"),  # other tools' caches
    *(".xmp", ".aae", ".md5", ".sha256", ".bak", ".orig", ".swp", "~"),
)
_NO_DATA_NAMES = re.compile(r"readme|licen[cs]e|copying|notice|makefile|\w+sums|#.*#")
_CLUTTER_PREFIXES = (".", "~$", "__MACOSX")
# Thumbnails, bins and snapshots, as NAS systems, desktops and file systems leave them.
_CLUTTER = {
    *("@eadir", "@__thumb", "@recycle", "@recently-snapshot", "@sharebin", "@tmp"),
    *("#recycle", "#snapshot", "~snapshot", "$recycle.bin", "system volume information"),
    *("network trash folder", "temporary items", "lost+found", "__pycache__", "thumbs.db"),
}
_MAX_KINDS_SHOWN = 5


def is_clutter(name: str) -> bool:
    return name.startswith(_CLUTTER_PREFIXES) or name.lower() in _CLUTTER


def is_about_the_dataset(name: str) -> bool:
    return bool(_NO_DATA_NAMES.fullmatch(os.path.splitext(name)[0].lower()))


def is_file_name(name: str) -> bool:
    """False where it could be a folder's, as `train`, `shots.v2` or a mounted `a.tar` could."""
    known = (*MEDIA_SUFFIXES, *CAPTION_SUFFIXES, *_TABLE_SUFFIXES, *_NO_DATA_SUFFIXES)
    return name.lower().endswith(known)


def kind_by_name(name: str) -> Kind:
    return "video" if name.lower().endswith(VIDEO_SUFFIXES) else "image"


def kohya_folder(location: str) -> tuple[int, str]:
    """The repeats and the words of a file in a folder such as `10_a red fox`."""
    # More digits are a year, and a leading zero is an ordinal.
    named = re.fullmatch(r"([1-9][0-9]{0,2})_(.*)", os.path.basename(os.path.dirname(location)))
    return (int(named[1]), named[2]) if named else (1, "")


def printable(location: str) -> str:
    """A path that need not be UTF-8, as text."""
    return os.fsencode(location).decode(errors="replace")


def warn_of_unread(locations: Iterable[str], expected: Collection[str], remedy: str) -> None:
    """One line for the files that may be data. Those with an `expected` suffix are not."""
    quiet = (*expected, *_NO_DATA_SUFFIXES)
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    for location in locations:
        name = os.path.basename(location).lower()
        if not (name.endswith(quiet) or _NO_DATA_NAMES.fullmatch(name)):
            kind = os.path.splitext(name)[1] or "with no extension"
            counts[kind] += 1
            first.setdefault(kind, location)
    if counts and not rank():
        kinds = [
            f"{count:,} {kind} ({first[kind]}{', ...' if count > 1 else ''})"
            for kind, count in counts.most_common(_MAX_KINDS_SHOWN)
        ]
        if rest := sum(count for _, count in counts.most_common()[_MAX_KINDS_SHOWN:]):
            kinds.append(f"and {rest:,} more")
        _warn_once(os.getcwd(), printable(f"Files that are not read: {', '.join(kinds)}. {remedy}"))


@cache
def _warn_once(cwd: str, message: str) -> None:
    """A run lists its sources several times, and a sensor at every tick."""
    log.warning("%s", message)
