"""Which prompt files to read, and how. Light enough for `--help` and for sensors."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import Field, PrivateAttr, field_validator

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.names import (
    CAPTION_SUFFIXES,
    MEDIA_SUFFIXES,
    is_about_the_dataset,
    kohya_folder,
    printable,
    warn_of_unread,
)
from tensorkiln.core.files.paths import absolute, in_bucket
from tensorkiln.core.files.sources import FoundFiles, SourceFile, find_files
from tensorkiln.core.fingerprint import stamp
from tensorkiln.core.s3 import inputs
from tensorkiln.core.settings import RowSettings
from tensorkiln.core.wording import listing
from tensorkiln.sources.formats.tars import TAR_SUFFIXES, describes_a_tar, is_tar
from tensorkiln.tables import TABLE_SUFFIXES

_PLAIN_SUFFIXES = (*CAPTION_SUFFIXES, *(f"{suffix}.gz" for suffix in CAPTION_SUFFIXES))
_PLAIN_SUFFIX = re.compile(rf"(?i)({'|'.join(map(re.escape, _PLAIN_SUFFIXES))})\Z")
DEFAULT_CAPTION = "(default)"
PROMPT_NAMES = ("prompt", "caption", "text")
SUFFIXES = (*TABLE_SUFFIXES, *_PLAIN_SUFFIXES)
_NOT_READ = (
    "Prompts come from JSONL, JSON, CSV, TSV and Parquet tables, and from one caption for each "
    "sample: the .txt, or else the .caption, with the same name as its picture. To read a tar "
    "that lies beside those, name it."
)


class Dataset(NamedTuple):
    """The prompts are the captions of the pictures at the same paths, and take their ids."""

    media_column: str | None = None
    lines: bool = False
    """Whether each line of a caption is a caption."""
    default: str | None = None
    """A text to cache as `DEFAULT_CAPTION`."""


class PromptSettings(RowSettings):
    prompts: list[Path] = Field(min_length=1)
    """Files (JSONL, JSON, CSV, TSV, Parquet, text, tar), folders or globs that hold the prompts."""
    overrides: list[Path] = Field(default_factory=list)
    """Files whose rows replace the text of the same ids in the prompt files."""
    variants: bool = False
    """A row may hold a list of captions. Every caption gets the id `<id>#<k>`."""
    id_column: str | None = None
    """The column of ids. By default `id`, or else the id comes from the text's hash."""
    prompt_column: list[str] = Field(default_factory=list)
    """The column of prompts. By default `prompt`, `caption` or `text`. Several give variants."""
    conversations: bool | None = None
    """Whether the rows are conversations. Default: as in the cache, or by its first row."""
    encoding: str | None = None
    """The encoding of files with no byte order mark. By default UTF-8, or else Windows-1252."""
    _dataset: Dataset | None = PrivateAttr(None)

    @property
    def dataset(self) -> Dataset | None:
        return self._dataset

    def of_dataset(self, dataset: Dataset) -> Self:
        captions = self.model_copy(update={"variants": True})
        captions._dataset = dataset
        return captions

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is not None:
            try:
                "a".encode(name)
            except (LookupError, UnicodeError):
                raise ValueError(
                    f"{name!r} is not a text encoding. Try utf-8, cp1252, gb18030 or shift_jis."
                ) from None
        return name

    @property
    def numbers_variants(self) -> bool:
        return self.variants or len(self.prompt_column) > 1


class PromptFiles(NamedTuple):
    main: list[SourceFile]
    overrides: list[SourceFile]
    unreachable: dict[str, str]
    """The folders and links that `--on-error skip` leaves out -> the problem."""


def prompt_files(settings: PromptSettings) -> list[Path]:
    """Everything whose stamp matters."""
    main, overrides, unreachable = find_prompt_files(settings)
    # A broken link has no stamp, but the folder that holds it shows when it comes or goes.
    gaps = (Path(location).absolute() for location in unreachable)
    nearest = [next(filter(os.path.exists, (gap, *gap.parents))) for gap in gaps]
    return [*(file.path for file in (*main, *overrides)), *nearest]


def find_prompt_files(settings: PromptSettings) -> PromptFiles:
    """An override inside a main folder is only an override."""
    search = _find_captions if settings.dataset else _find
    found = search(settings.prompts, skip=settings.on_error == "skip")
    new = _find(settings.overrides, skip=True)
    if new.unreachable:
        lines = [f"{printable(place)}: {problem}" for place, problem in new.unreachable.items()]
        raise InputError(listing("Some overrides cannot be listed:", lines))
    main, others = found.files, found.others + new.others
    if new.files:
        taken = {absolute(file.location) for file in new.files}
        main = [file for file in main if absolute(file.location) not in taken] or main
        others = [location for location in others if absolute(location) not in taken]
    warn_of_unread(others, MEDIA_SUFFIXES, _NOT_READ)
    return PromptFiles(main, new.files, found.unreachable)


def is_plain_text(file: SourceFile) -> bool:
    return file.location.lower().endswith(_PLAIN_SUFFIXES)


def is_caption(file: SourceFile) -> bool:
    return file.below is not None and (is_plain_text(file) or bool(folder_caption(file)))


def folder_caption(file: SourceFile) -> str | None:
    """For a picture in one of kohya's folders, such as `10_a red fox`: the words."""
    if file.below is None or file.below.count("/") > 1:
        return None
    if not file.below.lower().endswith(MEDIA_SUFFIXES):
        return None
    return kohya_folder(file.location)[1] or None


def without_suffix(name: str) -> str:
    return _PLAIN_SUFFIX.sub("", name)


def _find_captions(paths: Sequence[Path], *, skip: bool) -> FoundFiles:
    """There may be none. A picture that is named, or that a glob matches, has its own beside it."""
    found = FoundFiles()
    for path in paths:
        part = find_files(
            [path], (*SUFFIXES, *TAR_SUFFIXES), skip=skip, or_none=True, further=_pictures
        )
        pictures = [file for file in part.files if _is_picture(file)]
        if any(picture.below is None for picture in pictures):
            found.files += _captions_beside(pictures)
            continue
        # A text file that is named is a caption too: a list of prompts has no pictures.
        files = [
            SourceFile(f.location, f.below or f.path.name) if is_plain_text(f) else f
            for f in part.files
            if not _is_picture(f)
        ]
        tars = {file.location for file in files if is_tar(file.location)}
        files = [file for file in files if not describes_a_tar(file.location, tars)]
        part = _one_caption_each(FoundFiles(files, part.others, part.unreachable))
        used = _captions_among(part.files, pictures)
        found.files += used
        found.others += [*part.others, *(f.location for f in {*part.files}.difference(used))]
        found.unreachable |= part.unreachable
    return FoundFiles(list(dict.fromkeys(found.files)), sorted(found.others), found.unreachable)


def _captions_beside(pictures: list[SourceFile]) -> list[SourceFile]:
    def candidates(picture: SourceFile) -> list[SourceFile]:
        stem, name = (
            os.path.splitext(one)[0]
            for one in (picture.location, picture.below or picture.path.name)
        )
        return [SourceFile(stem + suffix, name + suffix) for suffix in CAPTION_SUFFIXES]

    groups = list(map(candidates, pictures))
    inputs.look_again(one.location for group in groups for one in group if in_bucket(one.location))
    firsts = (next((one for one in group if one.path.is_file()), None) for group in groups)
    return list(filter(None, firsts))


def _captions_among(files: list[SourceFile], pictures: list[SourceFile]) -> list[SourceFile]:
    """They lie where the pictures do. Any other table is most likely a tool's record."""
    archives = [f for f in files if is_tar(f.location) or f.location.lower().endswith(".parquet")]
    if archives and not pictures:
        return [file for file in archives if is_tar(file.location)] or archives
    stems = {os.path.splitext(file.location)[0]: file for file in pictures}
    captions = [
        file
        for file in filter(is_plain_text, files)
        if without_suffix(file.location) in stems or not is_about_the_dataset(file.path.name)
    ]
    if metadata := [file for file in files if file.path.name.lower().startswith("metadata.")]:
        return list(dict.fromkeys([*captions, *metadata]))
    captioned = {without_suffix(file.location) for file in captions}
    captions += [f for stem, f in stems.items() if stem not in captioned and folder_caption(f)]
    return captions or [f for f in files if not (is_tar(f.location) or is_plain_text(f))]


def _is_picture(file: SourceFile) -> bool:
    return file.location.lower().endswith(MEDIA_SUFFIXES)


def _pictures(_: list[SourceFile], others: Iterable[SourceFile]) -> list[SourceFile]:
    return list(filter(_is_picture, others))


def _find(paths: Sequence[Path], *, skip: bool) -> FoundFiles:
    found = find_files(paths, SUFFIXES, skip=skip, further=_further)
    tars = {file.location for file in found.files if is_tar(file.location)}
    files = [file for file in found.files if not (tars and describes_a_tar(file.location, tars))]
    return _one_caption_each(FoundFiles(files, found.others, found.unreachable))


def _further(usual: list[SourceFile], others: Iterable[SourceFile]) -> list[SourceFile]:
    """Tars, unless other prompts lie beside them, and pictures that only their folder describes."""
    tars, pictures = [], []
    for file in others:
        if is_tar(file.location):
            tars.append(file)
        elif folder_caption(file):
            pictures.append(file)
    locations = {file.location for file in tars}
    if tars and all(describes_a_tar(file.location, locations) for file in usual):
        return tars
    if not pictures or not all(is_caption(file) or _is_sidecar(file) for file in usual):
        return []
    captioned = {without_suffix(file.location) for file in usual}
    by_stem = {os.path.splitext(file.location)[0]: file for file in pictures}
    return [file for stem, file in by_stem.items() if stem not in captioned]


def _is_sidecar(file: SourceFile) -> bool:
    return bool(stamp(file.location.removesuffix(".json") + ".txt"))


def _one_caption_each(found: FoundFiles) -> FoundFiles:
    """A sample's caption is `1.txt`, or else `1.caption`. A `1.json` beside it describes it."""
    lesser = [
        file.location
        for file in found.files
        if file.below and file.below.lower().endswith((".json", ".caption", ".caption.gz"))
    ]
    if not lesser:
        return found
    captions = {file.location for file in found.files if is_caption(file)}
    captions |= {location for location in found.unreachable if _PLAIN_SUFFIX.search(location)}
    samples = set(map(without_suffix, captions))
    with_txt = set(map(without_suffix, captions.difference(lesser)))
    beside = dict.fromkeys(
        location
        for location in lesser
        if without_suffix(location) in with_txt or location.removesuffix(".json") in samples
    )
    files = [file for file in found.files if file.location not in beside]
    return FoundFiles(files, [*found.others, *beside], found.unreachable)
