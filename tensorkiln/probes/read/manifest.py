"""The dataset folder, as its writer and its reader both know it.

<family>/prompt_NNNN.pt, manifest.json, report/    published
.kiln/staged/<family>/prompt_NNNN.pt               checked, and awaiting a publish
.kiln/records/<family>/prompt_NNNN.json            the outcome of each item's last build
.kiln/published.json                               a digest of the last manifest written
.kiln/retired/<checksum>.pt                        replaced, and kept for open readers
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.records import read_record
from tensorkiln.core.files.signatures import HEAD_BYTES, describe
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.formats import require_known_format
from tensorkiln.core.wording import first_line

DATASET_VERSION = 2
"""Version 1 has the four `ROLES` in one shape, and is still written wherever that is enough."""
ROLES = ("early", "middle", "late", "final")
MANIFEST = "manifest.json"
REPORT_FOLDER = "report"
REPORT_FILES = SUMMARY, RECORDS, PLOT = "summary.parquet", "records.parquet", "features.png"
PRIVATE = ".kiln"
PUBLISHED = f"{PRIVATE}/published.json"
READERS_LOCK = f"{PRIVATE}/readers"
RETIRED = f"{PRIVATE}/retired"


class DamagedManifestError(InputError):
    def __init__(self, path: Path, fault: str, *, surely_ours: bool) -> None:
        self.fault = fault
        remedy = "Restore it, or move it away and run `tensorkiln probe` again."
        if (path.parent / PRIVATE / "records").is_dir():
            surely_ours, remedy = True, "Run `tensorkiln probe` again, which restores it."
        doubt = "" if surely_ours else "not the manifest of a probe dataset, or is "
        super().__init__(f"{path} is {doubt}damaged ({fault}). {remedy}")


def item_path(root: Path, family: str, prompt_id: int) -> Path:
    return root / family / f"prompt_{prompt_id:04d}.pt"


def staged_path(root: Path, family: str, prompt_id: int) -> Path:
    return item_path(root / PRIVATE / "staged", family, prompt_id)


def record_path(root: Path, family: str, prompt_id: int) -> Path:
    return item_path(root / PRIVATE / "records", family, prompt_id).with_suffix(".json")


def retired_path(root: Path, checksum: str) -> Path:
    return root / RETIRED / f"{checksum}.pt"


def shapes_of(entry: dict[str, Any]) -> dict[str, list[int]]:
    """By role, for an entry of ours or a build's record. Version 1 gives one shape for all."""
    shapes: dict[str, list[int]] = entry.get("shapes") or dict.fromkeys(ROLES, entry["shape"])
    return shapes


def read_manifest(root: Path) -> dict[str, Any] | None:
    path = root / MANIFEST
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        manifest: dict[str, Any] = json.loads(content)
    except (ValueError, RecursionError) as error:
        known = describe(content[:HEAD_BYTES])
        fault: str | None = f"it is {known.name}" if known else first_line(error)
    else:
        fault = next(_faults(root, manifest), None)
    if fault:
        ours = b'"dataset_version"' in content or b'"inventory"' in content
        raise DamagedManifestError(path, fault, surely_ours=ours)
    return manifest


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def is_role(value: object) -> bool:
    return isinstance(value, str) and bool(value) and value.isprintable()


def _is_shape(value: Any) -> bool:
    return _list_of(_is_count)(value) and len(value) == 4


def _list_of(test: Callable[[Any], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, list) and bool(value) and all(map(test, value))


# By hand, since the reader does without pydantic.
_ENTRY: dict[str, Callable[[Any], bool]] = {
    "family": lambda value: _is_text(value) and bool(re.fullmatch(r"\w[\w.-]*", value)),
    "prompt_id": _is_count,
    "bytes": _is_count,
    "roles": _list_of(is_role),
}
# Another program's manifest has none of these, and ours has them all.
_OUR_ENTRY: dict[str, Callable[[Any], bool]] = {
    "checksum": lambda value: _is_text(value) and bool(re.fullmatch("[0-9a-f]{32}", value)),
    "settings_fingerprint": _is_text,
    "source_fingerprints": _list_of(_is_text),
    "prompt": _is_text,
    "shape": _is_shape,
    "coords_count": _is_count,
    "timesteps_count": _is_count,
}


def _faults(root: Path, manifest: Any) -> Iterator[str]:
    """Only the first may be asked for: each test relies on those before it."""
    version: Any = manifest.get("dataset_version") if isinstance(manifest, dict) else None
    if not _is_count(version) or not version:
        yield "it has no valid dataset_version"
    if version > DATASET_VERSION:
        for known in range(1, DATASET_VERSION + 1):
            as_written = digest_json(manifest | {"dataset_version": known})
            if read_record(root / PUBLISHED).get("manifest") == as_written:
                yield f"its dataset_version was written as {known}, and is {version}"
        require_known_format(root / MANIFEST, version, DATASET_VERSION)
    roles = manifest.get("roles", list(ROLES))
    if not _list_of(ROLES.__contains__ if version == 1 else is_role)(roles):
        yield "it has no valid roles"
    entries = manifest.get("inventory")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        yield "it has no valid inventory"
    for number, entry in enumerate(entries):
        ours = "settings_fingerprint" in entry or "source_fingerprints" in entry
        for key, is_valid in (_ENTRY | _OUR_ENTRY).items():
            is_read = ours or key in _ENTRY or (key == "checksum" and key in entry)
            if is_read and not is_valid(entry.get(key)):
                yield f"entry {number} of its inventory has no valid {key}"
        if not set(entry["roles"]) <= set(ROLES if version == 1 else roles):
            yield f"entry {number} of its inventory has no valid roles"
        shapes = entry.get("shapes", dict.fromkeys(entry["roles"], [0] * 4))
        if not isinstance(shapes, dict) or not all(map(_is_shape, shapes.values())):
            yield f"entry {number} of its inventory has no valid shapes"
        if shapes.keys() != set(entry["roles"]):
            yield f"entry {number} of its inventory has shapes for other roles"
        if not isinstance(entry.get("recorder", {}), dict):
            yield f"entry {number} of its inventory has no valid recorder"
    if len({(entry["family"], entry["prompt_id"]) for entry in entries}) < len(entries):
        yield "its inventory has an item twice"
