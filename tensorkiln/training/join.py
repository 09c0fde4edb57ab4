"""Pictures and captions -> samples, and those that have no partner."""

import json
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter, itemgetter

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.names import CAPTION_SUFFIXES, MEDIA_SUFFIXES, kohya_folder
from tensorkiln.core.files.paths import absolute
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.progress import log
from tensorkiln.core.sorting import Sorter
from tensorkiln.core.wording import counted, listing, some
from tensorkiln.sources.media.location import archive_of, copy_suffix, is_archived, shown
from tensorkiln.sources.prompts.settings import DEFAULT_CAPTION
from tensorkiln.store.format.rows import Row
from tensorkiln.training.format import Sample
from tensorkiln.training.settings import PrepareSettings


class MismatchError(InputError):
    def __init__(self, message: str, left_out: list[str]) -> None:
        super().__init__(message)
        self.left_out = left_out


@dataclass
class Joined:
    rows: Sorter[Row] = field(default_factory=lambda: Sorter(attrgetter("id")))
    uncaptioned: list[str] = field(default_factory=list)
    without_picture: list[str] = field(default_factory=list)
    same_id: list[str] = field(default_factory=list)
    captioned_twice: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    repeats: dict[str, int] = field(default_factory=dict)
    """By folder."""
    too_deep: dict[str, None] = field(default_factory=dict)
    """Folders that are named as kohya's are, and give no repeats."""
    removed: Counter[str] = field(default_factory=Counter)
    """The samples of the current version that are gone, by folder or archive."""
    by_default: int = 0

    def left_out(self) -> list[str]:
        return [
            *(f"no caption: {one}" for one in self.uncaptioned),
            *(f"no picture: {one}" for one in self.without_picture),
            *(f"one id: {one}" for one in self.same_id),
            *(f"captioned twice: {one}" for one in self.captioned_twice),
        ]

    def report(self, settings: PrepareSettings) -> None:
        if self.repeats:
            folders = some(f"{name} {count} times" for name, count in self.repeats.items())
            log.warning("An epoch repeats %s, as kohya would. --no-repeats prevents it.", folders)
        if self.too_deep:
            log.warning(
                "No repeats are taken from %s. For those, give the folder just above as --data.",
                some(self.too_deep),
            )
        if self.empty:
            log.warning("The caption is empty for %s. See --default-caption.", some(self.empty))
        if self.by_default:
            log.info("The default caption goes to %s.", counted(self.by_default, "pictures"))
        elif settings.default_caption is not None:
            log.warning("--default-caption is not used: every picture has a caption.")

    def require_usable(self, settings: PrepareSettings) -> None:
        skipping, count = settings.on_error == "skip", len(self.left_out())
        if len(self.rows) and count <= (settings.max_skipped if skipping else 0):
            return
        kinds = {
            "Pictures with no caption. Add one, or give --default-caption:": self.uncaptioned,
            "Captions with no picture. Remove them, or restore the picture:": self.without_picture,
            "Pictures with one id. Rename them, or give --keep-extensions:": self.same_id,
            "Pictures with captions in two files. Keep one of the two:": self.captioned_twice,
        }
        lines = [listing(headline, found) for headline, found in kinds.items() if found]
        unpaired = "".join([*self.uncaptioned, *self.without_picture])
        if (
            self.uncaptioned
            and self.without_picture
            and not unicodedata.is_normalized("NFC", unpaired)
        ):
            lines.append(
                "Names that look alike may differ: some have separate accents, as macOS writes "
                "them. Convert both to Unicode NFC."
            )
        if not len(self.rows):
            lines.append("No sample is left. If a list names the pictures, give that as --data.")
        elif skipping:
            lines.append(f"To leave all {count:,} out, raise --max-skipped to that.")
        else:
            lines.append(f"Or leave out {counted(count, 'inputs')} with --on-error skip.")
        message = "\n".join(["The pictures and captions do not match.", *lines])
        raise MismatchError(message, self.left_out())


def join(pictures: Iterable[Row], captions: Iterable[Row], settings: PrepareSettings) -> Joined:
    """A caption belongs to the picture with its id, with or without the picture's extension."""
    both: Sorter[tuple[str, str, bool, Row]] = Sorter(itemgetter(0))
    default, folders = None, set()
    for row in pictures:
        id = row.id.removesuffix(copy_suffix(row))
        both.add((_root(id), id, True, row._replace(info=None, places=())), len(row.source))
        folders.add(_folder(row))
    for row in captions:
        if row.id == DEFAULT_CAPTION:
            default = row
        elif row.id:
            id = row.id.rpartition("#")[0]
            both.add(
                (
                    _root(id),
                    id,
                    False,
                    Row(row.id, row.key, row.source.strip()[:1], origin=row.origin),
                )
            )
    joined = Joined()
    for _, group in groupby(both, itemgetter(0)):
        found: dict[bool, dict[str, list[Row]]] = {
            True: defaultdict(list),
            False: defaultdict(list),
        }
        for _, id, is_picture, row in group:
            found[is_picture][id].append(row)
        _match(found[True], found[False], default, folders, settings, joined)
    return joined


def _match(
    pictures: dict[str, list[Row]],
    captions: dict[str, list[Row]],
    default: Row | None,
    folders: set[str],
    settings: PrepareSettings,
    joined: Joined,
) -> None:
    used = set[str]()
    for stem, group in groupby(sorted(pictures, key=_stem), _stem):
        ids = list(group)
        own = [
            [
                name
                for name in dict.fromkeys((id, stem))
                if name in captions
                and not _is_anothers(captions[name][0], pictures[id][0], folders)
            ]
            for id in ids
        ]
        used.update(*(own if len(ids) == 1 else (names[:1] for names in own)))
        if len(ids) > 1 and not settings.keep_extensions:
            joined.same_id.append(" and ".join(shown(pictures[id][0].source) for id in ids))
            continue
        for id, names in zip(ids, own, strict=True):
            picture = shown(pictures[id][0].source)
            if len(names) > len(ids):
                files = " and ".join(str(captions[name][0].origin) for name in names)
                joined.captioned_twice.append(f"{picture} in {files}")
                continue
            texts = captions[names[0]] if names else []
            texts.sort(key=lambda row: int(row.id.rpartition("#")[2]))
            # A table's blank cell beside a caption is no caption of its own.
            texts = [row for row in texts if row.source] or texts
            if not any(row.source for row in texts):
                if default:
                    texts, joined.by_default = [default], joined.by_default + 1
                elif texts:
                    joined.empty.append(picture)
                else:
                    joined.uncaptioned.append(picture)
                    continue
            row = _sample(id if len(ids) > 1 else stem, id, pictures[id], texts, settings, joined)
            joined.rows.add(row, len(row.source))
    joined.without_picture += [
        f"{name!r} in {rows[0].origin}" for name, rows in captions.items() if name not in used
    ]


def _is_anothers(caption: Row, picture: Row, folders: set[str]) -> bool:
    """A caption file that lies among pictures is for one of those."""
    file = absolute(caption.origin or "")
    folder = os.path.dirname(file)
    is_file = file.lower().endswith(CAPTION_SUFFIXES)
    return is_file and folder in folders and folder != _folder(picture)


def _folder(picture: Row) -> str:
    """Or its archive."""
    source = picture.source
    return archive_of(source) if is_archived(source) else os.path.dirname(source)


def removed_from(earlier: Iterable[Row], now: Iterable[Row]) -> Counter[str]:
    """Both are in the order of their ids."""
    ids, removed = (row.id for row in now), Counter[str]()
    id = next(ids, None)
    for row in earlier:
        while id is not None and id < row.id:
            id = next(ids, None)
        if id != row.id:
            removed[_folder(row)] += 1
    return removed


def _sample(
    id: str,
    picture: str,
    copies: list[Row],
    texts: list[Row],
    settings: PrepareSettings,
    joined: Joined,
) -> Row:
    by_suffix = {copy_suffix(row): row for row in copies}
    first = by_suffix[""]
    repeats = (
        1 if settings.no_repeats or is_archived(first.source) else kohya_folder(first.source)[0]
    )
    if repeats > 1 and picture.count("/") > 1:
        repeats, joined.too_deep[_folder(first)] = 1, None
    elif repeats > 1:
        joined.repeats[first.source.split("/")[-2]] = repeats
    sizes = [by_suffix[one].sizes or {} for one in settings.copies()[:: 1 + settings.mirror]]
    shapes = [[one.get("frames", 1), one["height"], one["width"]] for one in sizes]
    sample = Sample(picture, [row.id for row in texts], repeats, shapes)
    key = digest_json([sorted(row.key for row in copies), [row.key for row in texts], repeats])
    return Row(id, key, first.source, first.length, json.dumps(sample), first.sizes)


def _stem(id: str) -> str:
    stem, dot, _ = id.rpartition(".")
    return stem if dot and stem and id.lower().endswith(MEDIA_SUFFIXES) else id


def _root(id: str) -> str:
    """`a.png.jpg` has the caption `a.png.txt`."""
    return id if (stem := _stem(id)) == id else _root(stem)
