"""Which objects a key, a prefix or a glob in a bucket stands for."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorkiln.core.files.names import is_clutter
from tensorkiln.core.s3 import inputs

WILDCARD = re.compile(r"[*?[]")


def search_bucket(path: Path) -> Iterator[tuple[str, str | None, bool]]:
    """Each object's URL, its name below the folder that holds it, and whether it was named."""
    inputs.look_again([url := str(path)])
    if len(path.parts) > 2 and path.is_file():
        yield url, None, True
        return
    # As on a disk, a folder that exists is taken literally.
    names, pattern = inputs.names_below(prefix := f"{url}/", deep=True), path.parts[:0]
    wild = next((at for at, part in enumerate(path.parts) if at > 1 and WILDCARD.search(part)), 0)
    if wild and not names:
        prefix, pattern = f"s3://{'/'.join(path.parts[1:wild])}/", path.parts[wild:]
        names = inputs.names_below(prefix, deep=True)
    heads = (name for name in names if name.endswith(".kiln/head.json"))
    ours = {name.removesuffix(".kiln/head.json") + "index.json" for name in heads}
    for name in names:
        parts = name.split("/")
        if name not in ours and not any(map(is_clutter, parts)):
            below = _below(parts, pattern)
            if below is not None:
                yield prefix + name, "/".join(below) or None, False


def _below(
    parts: Sequence[str], pattern: Sequence[str], *, deep: bool = False
) -> Sequence[str] | None:
    """What is left of a name after the pattern. After `**`, a last wildcard takes only files."""
    if not pattern:
        return parts
    if pattern[0] == "**":
        tries = (_below(parts[at:], pattern[1:] or ["*"], deep=True) for at in range(len(parts)))
        return next((rest for rest in tries if rest is not None), None)
    if not parts or not fnmatch.fnmatchcase(parts[0], pattern[0]):
        return None
    if deep and len(pattern) == 1 and len(parts) > 1 and WILDCARD.search(pattern[0]):
        return None
    return _below(parts[1:], pattern[1:], deep=deep)
