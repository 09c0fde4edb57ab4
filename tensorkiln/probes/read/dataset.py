"""The reader. It needs torch, numpy and xxhash, and pandas for the inventory."""

import copy
import fcntl
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from torch.utils.data import Dataset

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.paths import local_path
from tensorkiln.core.fingerprint import digest_file, digest_json
from tensorkiln.core.wording import some
from tensorkiln.probes.read.manifest import (
    MANIFEST,
    READERS_LOCK,
    ROLES,
    item_path,
    read_manifest,
    retired_path,
)
from tensorkiln.probes.read.unpickle import load_plain

if TYPE_CHECKING:
    import pandas as pd

Choice = TypeVar("Choice", str, int)


class ProbeDataset(Dataset[dict[str, Any]]):
    """The items of a probe dataset, by family and then by prompt, with memory-mapped features.

    It keeps showing the dataset as it was when opened, even while that is being rebuilt.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        families: str | Iterable[str] | None = None,
        prompt_ids: int | Iterable[int] | None = None,
        roles: str | Iterable[str] | None = None,
    ) -> None:
        self._root = local_path(root).absolute()
        self._lease = _Lease(self._root / READERS_LOCK)
        manifest = read_manifest(self._root)
        if manifest is None:
            raise InputError(f"{root} has no {MANIFEST}. Give the output of `tensorkiln probe`.")
        entries = manifest["inventory"]
        kept_families = set(_chosen("family", families, (e["family"] for e in entries)))
        kept_ids = set(_chosen("prompt", prompt_ids, (e["prompt_id"] for e in entries)))
        self._entries: list[dict[str, Any]] = [
            e for e in entries if e["family"] in kept_families and e["prompt_id"] in kept_ids
        ]
        known = manifest.get("roles", ROLES)
        if manifest["dataset_version"] > 1:  # where families have roles of their own
            held = {role for entry in self._entries or entries for role in entry["roles"]}
            known = [role for role in known if role in held]
        self.roles = _chosen("role", roles, known)
        self._keeps_all_roles = roles is None and manifest["dataset_version"] > 1
        if roles is not None:
            _require_roles(self._entries, self.roles)
        self._verified: set[tuple[object, ...]] = set()

    @property
    def families(self) -> list[str]:
        return list(dict.fromkeys(entry["family"] for entry in self._entries))

    @property
    def prompt_ids(self) -> list[int]:
        return sorted({entry["prompt_id"] for entry in self._entries})

    @property
    def inventory(self) -> "pd.DataFrame":
        """The manifest's entries: row `i` describes item `i`, with the path that it has now."""
        import pandas as pd

        return pd.DataFrame([entry | {"path": str(self._path(entry))} for entry in self._entries])

    def split(self, test_fraction: float = 0.2, *, seed: int = 0) -> tuple[Self, Self]:
        """Train and test sets that share no prompt. Neither is empty."""
        prompts = sorted(self.prompt_ids, key=lambda prompt: digest_json([seed, prompt]))
        if not 0 < test_fraction < 1 or len(prompts) < 2:
            raise InputError(
                "A split needs two prompts or more and a test_fraction between 0 and 1, "
                f"not {len(prompts)} and {test_fraction}."
            )
        count = min(max(round(test_fraction * len(prompts)), 1), len(prompts) - 1)
        held_out = set(prompts[:count])
        train, test = copy.copy(self), copy.copy(self)
        train._entries = [e for e in self._entries if e["prompt_id"] not in held_out]
        test._entries = [e for e in self._entries if e["prompt_id"] in held_out]
        return train, test

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> dict[str, Any]:
        entry = self._entries[index]
        path = self._path(entry)
        item = self._load(path, entry)
        if item is None and "checksum" in entry:
            item = self._load(retired_path(self._root, entry["checksum"]), entry)
        if item is None:
            raise KilnError(
                f"{path} is missing or disagrees with {MANIFEST}. Delete it if it is there, and "
                "run `tensorkiln probe` again: that rebuilds only this item."
            )
        if self._keeps_all_roles:  # each family has its own, in its own order
            return item
        return item | {"features": {role: item["features"][role] for role in self.roles}}

    def _path(self, entry: dict[str, Any]) -> Path:
        # Not the entry's own path, which holds only where the dataset was built.
        return item_path(self._root, entry["family"], entry["prompt_id"])

    def _load(self, path: Path, entry: dict[str, Any]) -> dict[str, Any] | None:
        """The item, if this file is the one that the entry describes."""
        try:
            identity = _identity(path)
            if identity[0] != entry["bytes"]:
                return None
            if "checksum" in entry and (path, *identity) not in self._verified:
                if digest_file(path) != entry["checksum"]:
                    return None
                self._verified.add((path, *identity))
            item: dict[str, Any] = load_plain(path, mmap=True)
            if _identity(path) != identity:
                return None
        except FileNotFoundError:
            return None
        except InputError as error:
            raise InputError(f"{path} {error}.") from error
        same = (item["model_family"], item["prompt_id"]) == (entry["family"], entry["prompt_id"])
        return item if same else None


class _Lease:
    """A shared lock that tells writers to keep replaced items, where the folder allows one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return _Lease, (self._path,)


def _require_roles(entries: list[dict[str, Any]], roles: list[str]) -> None:
    for entry in entries:
        if lacking := [role for role in roles if role not in entry["roles"]]:
            raise InputError(
                f"The family {entry['family']} has no role {some(lacking)}. It has "
                f"{some(entry['roles'])}. Choose the families too, with families=."
            )


def _identity(path: Path) -> tuple[int, int, int]:
    """Unlike a stamp, this survives the hard link by which a writer retires the file."""
    status = path.stat()
    return status.st_size, status.st_ino, status.st_mtime_ns


def _chosen(
    what: str, asked: Choice | Iterable[Choice] | None, available: Iterable[Choice]
) -> list[Choice]:
    known = dict.fromkeys(available)
    if asked is None:
        return list(known)
    chosen: list[Any] = (
        [asked] if isinstance(asked, str) or not isinstance(asked, Iterable) else list(asked)
    )
    if unknown := [choice for choice in chosen if choice not in known]:
        raise InputError(f"This dataset has no {what} {some(unknown)}. It has {some(known)}.")
    return chosen
