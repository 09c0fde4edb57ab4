"""Where a cache's bytes live."""

from pathlib import Path

from tensorkiln.core.files.paths import in_bucket
from tensorkiln.storage.bucket import Bucket
from tensorkiln.storage.interface import Storage
from tensorkiln.storage.local import LocalFolder


def open_storage(root: Path) -> Storage:
    return Bucket(root) if in_bucket(root) else LocalFolder(root)
