"""WebDataset and img2dataset: a tar's members, grouped into samples by their names."""

import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tensorkiln.core.files.names import is_clutter, printable
from tensorkiln.core.files.signatures import HEAD_BYTES, describe
from tensorkiln.core.wording import first_line, readable_bytes
from tensorkiln.tables import TableError

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")
"""All but the first are listed in order to be refused by name."""
MAX_MEMBER_BYTES = 1 << 30

_BLOCK = 512
_MOST_PADDING = 4 << 20  # writers round a tar up to 10 kB, and tape tools to a few MB
_AGAIN = "Copy or download it again."


class TarMember(NamedTuple):
    name: str
    start: int
    size: int
    problem: str = ""
    """Why it cannot be read."""

    def read(self, file: BinaryIO) -> bytes:
        if self.problem:
            raise ValueError(self.problem)
        file.seek(self.start)
        return file.read(self.size)


def is_tar(location: str) -> bool:
    return location.lower().endswith(TAR_SUFFIXES)


def describes_a_tar(location: str, tars: set[str]) -> bool:
    """img2dataset's record of its downloads, which lists the failed ones too."""
    endings = (one for one in (".parquet", "_stats.json") if location.endswith(one))
    return any(f"{location.removesuffix(ending)}.tar" in tars for ending in endings)


def read_samples(path: Path) -> dict[str, dict[str, TarMember]]:
    """Key -> the rest of each member's name -> where it lies. Only headers are read."""
    samples: dict[str, dict[str, TarMember]] = {}
    for part in _members(path):
        if not any(map(is_clutter, part.name.split("/"))):
            folder, slash, base = part.name.rpartition("/")
            stem, _, ending = base.partition(".")
            sample = samples.setdefault(folder + slash + stem, {})
            if ending.lower() in sample:
                part = part._replace(problem="the tar has two members of this name. Keep one.")
            sample[ending.lower()] = part
    return samples


def _members(path: Path) -> Iterator[TarMember]:
    with path.open("rb") as file:
        content = describe(file.read(HEAD_BYTES))
        if content and content.name != "a tar archive":
            packed = content.remedy == "Unpack it."
            remedy = "Decompress it to a plain .tar, to be read in place." if packed else ""
            raise TableError(path, 0, f"this is {content.name}. {remedy or content.remedy}".strip())
        size, end, where = file.seek(0, 2), 0, "at its start"
        earlier: dict[str, TarMember] = {}
        file.seek(0)
        try:
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
                for member in tar:
                    name = printable(member.name)
                    stored = member.size if member.isfile() else 0
                    end = member.offset_data + stored + -stored % _BLOCK
                    if member.issparse():
                        problem = f"{name} is stored sparsely. Pack it again without --sparse."
                        raise TableError(path, 0, problem)
                    if end > size:
                        raise _cut(path, f"within {name}", size)
                    where = f"after {name}"
                    if not member.isdir():
                        earlier[member.name] = _member(member, earlier)
                        yield earlier[member.name]
        except tarfile.TarError as error:
            raise _cut(path, f"{where} ({first_line(error)})", end) from error
        # tarfile takes any header that it cannot read for the end.
        file.seek(end)
        if not _BLOCK <= size - end <= _MOST_PADDING or any(file.read()):
            raise _cut(path, where, end)


def _member(member: tarfile.TarInfo, earlier: dict[str, TarMember]) -> TarMember:
    name = "/".join(step for step in member.name.split("/") if step not in ("", ".", ".."))
    if member.islnk() and member.linkname in earlier:
        return earlier[member.linkname]._replace(name=name)
    problem = ""
    if not member.isfile():
        problem = "it is a link or a device. Pack the file itself, as `tar --dereference` does."
    elif member.size > MAX_MEMBER_BYTES:
        limit = readable_bytes(MAX_MEMBER_BYTES)
        problem = f"it is past the limit of {limit} for a member. Give it as a file of its own."
    return TarMember(name, member.offset_data, member.size, problem)


def _cut(path: Path, where: str, byte: int) -> TableError:
    return TableError(path, 0, f"the tar is cut or damaged {where}, at byte {byte:,}. {_AGAIN}")
