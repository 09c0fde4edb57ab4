"""`tensorkiln cache copy`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.cli.shared.output import DryRunFlag, JsonFlag, show
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.paths import absolute, in_bucket, output_path
from tensorkiln.core.wording import counted, readable_bytes
from tensorkiln.store.format.folder import Folder

if TYPE_CHECKING:
    from tensorkiln.store.upkeep.copy import Copied


def copy(
    source: Path,
    target: Path,
    /,
    *,
    version: str | None = None,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Copy a version between folders and buckets. It verifies, and sends only what is missing.

    Parameters
    ----------
    source
        A cache or a training set. Or a probe dataset or a release that is in a bucket.
    target
        The version becomes the current one there.
    version
        A version, or a tag, which is copied too. Default: the current version.
    """
    from tensorkiln.storage.published import read_pointer

    source, target = output_path(source), output_path(target)
    if absolute(source) == absolute(target):
        raise InputError(f"{source} is both the source and the target. Give another target.")
    if in_bucket(source) and read_pointer(source)[1]:
        done = _download(source, target, version, dry_run=dry_run)
    else:
        done = _copy(Folder(source, dry=True), Folder(target, dry_run), version)
    text = (
        f"{'Would copy' if dry_run else 'Copied'} version {done.version} to {target}: "
        f"{counted(done.files, 'files')} ({readable_bytes(done.bytes)}), and {done.present:,} "
        "that were there already."
    )
    show(asdict(done) | {"dry_run": dry_run}, text, as_json=json)


def _copy(source: Folder, target: Folder, version: str | None) -> "Copied":
    from tensorkiln.store.format.rows import TRAINING_SET
    from tensorkiln.store.format.tags import find_version, read_tags
    from tensorkiln.store.upkeep.copy import copy_version
    from tensorkiln.store.write.recovery import require_cache, required_version
    from tensorkiln.training.copy import copy_set
    from tensorkiln.training.format import open_set

    require_cache(source)
    found = find_version(source, version or required_version(source).version, pin=True)
    tag = version if version in read_tags(source) else None
    if found.spec.pipeline == TRAINING_SET:
        return copy_set(source, open_set(source, found.version), target, tag)
    return copy_version(source, found, target, tag)


def _download(source: Path, target: Path, version: str | None, *, dry_run: bool) -> "Copied":
    from tensorkiln.storage.published import download
    from tensorkiln.store.upkeep.copy import Copied

    if version or in_bucket(target):
        raise InputError(
            f"{source} is a probe dataset or a release. Copy it to a disk, with no --version."
        )
    record, names = download(source, target.absolute(), dry_run=dry_run)
    size = sum(record["files"][name][0] for name in names)
    return Copied(record["version"], len(names), size, len(record["files"]) - len(names))
