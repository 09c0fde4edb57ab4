"""The folder that a `cache` command was given."""

from pathlib import Path

from tensorkiln.core.files.paths import output_path
from tensorkiln.store.format.folder import Folder


def existing(dir: Path, *, dry: bool = False) -> Folder:
    from tensorkiln.store.write.recovery import require_cache

    folder = Folder(output_path(dir), dry)
    require_cache(folder)
    return folder
