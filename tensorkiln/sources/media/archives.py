"""The pictures within a tar or a Parquet file."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln.core.files.names import CAPTION_SUFFIXES, MEDIA_SUFFIXES, kind_by_name, printable
from tensorkiln.core.files.paths import absolute
from tensorkiln.core.files.sources import SourceFile
from tensorkiln.core.wording import some
from tensorkiln.sources.formats.parquet import cell_bytes, media_column, row_id
from tensorkiln.sources.formats.tars import is_tar, read_samples
from tensorkiln.sources.media.lists import ID_COLUMN, path_in_cell
from tensorkiln.sources.media.location import in_parquet, in_tar, member_digest
from tensorkiln.tables import (
    ABSENT,
    BadRow,
    Column,
    Notice,
    Record,
    TableError,
    as_id,
    as_text,
    read_table,
)

_DESCRIPTIONS = (*CAPTION_SUFFIXES, ".json", ".cls")


class Archived(NamedTuple):
    id: str
    key: str
    source: str


def read_archive(file: SourceFile, column: str | None) -> Iterator[Archived | BadRow | Notice]:
    return _tar(file, column) if is_tar(file.location) else _parquet(file, column)


def _tar(file: SourceFile, column: str | None) -> Iterator[Archived | BadRow | Notice]:
    samples, wanted = read_samples(file.path), (column or "").lower().lstrip(".")
    unused, without = Counter[str](), list[str]()
    with file.path.open("rb") as stream:
        for key, parts in samples.items():
            media = [ending for ending in parts if f".{ending}".endswith(MEDIA_SUFFIXES)]
            plain = [ending for ending in media if "." not in ending]  # 1.jpg before 1.depth.png
            chosen = [one for one in parts if one == wanted] if wanted else plain or media
            others = (one for one in parts if one not in chosen)
            unused.update(one for one in others if not f".{one}".endswith(_DESCRIPTIONS))
            if not chosen:
                without.append(key)
                continue
            part = parts[chosen[0]]
            try:
                if len(chosen) > 1:
                    raise ValueError(
                        f"the sample {key!r} has several pictures ({some(chosen)}), as a key ends "
                        "at the first dot. Choose an ending with --media-column, or rename them."
                    )
                id, source = as_id(key), in_tar(absolute(file.location), part)
                content = f"{kind_by_name(part.name)}:{member_digest(part.read(stream))}"
                yield Archived(id, content, as_text(source, "path"))
            except ValueError as error:
                yield BadRow(0, f"{printable(part.name)} at byte {part.start:,}: {error}")
    if len(without) == len(samples):
        endings = some(sorted({ending for parts in samples.values() for ending in parts})) or "none"
        what = f"ends in .{wanted}" if wanted else "is a picture or a video"
        problem = f"no member {what} (found: {endings}). Name an ending with --media-column."
        raise TableError(file.path, 0, problem)
    if without:
        yield Notice(f"these samples have no picture, and are not used: {some(without)}.")
    if unused and not wanted:
        yield Notice(f"members with these endings are not used: {some(sorted(unused))}.")


def _parquet(file: SourceFile, wanted: str | None) -> Iterator[Archived | BadRow | Notice]:
    if not (column := media_column(file.path, wanted)):
        raise TableError(file.path, 0, "it changed while it was being read. Run again.")
    kind = "video" if column.name.lower() in ("video", "mp4") else "image"
    for item in read_table(file.path, [ID_COLUMN, Column((column.name,))]):
        if not isinstance(item, Record):
            yield item
        elif not path_in_cell(item.values[1]):
            id, content = item.values[0], cell_bytes(item.values[1])
            try:
                if content is None:
                    raise ValueError(f"its {column.name} is null. Fill it, or remove the row.")
                source = in_parquet(absolute(file.location), column.name, item.line)
                id = as_id(row_id(file, item.line) if id is ABSENT else id)
                yield Archived(id, f"{kind}:{member_digest(content)}", as_text(source, "path"))
            except ValueError as error:
                yield BadRow(item.line, str(error))
