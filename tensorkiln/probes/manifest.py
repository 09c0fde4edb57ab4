"""The dataset folder, as its writer and its reader both know it.

<family>/prompt_NNNN.pt, manifest.json, report/    published
.kiln/staged/<family>/prompt_NNNN.pt               checked, and awaiting a publish
.kiln/records/<family>/prompt_NNNN.json            the outcome of each item's last build
.kiln/retired/<checksum>.pt                        replaced, and kept for open readers
"""

import json
from pathlib import Path
from typing import Any

from tensorkiln.core.errors import InputError
from tensorkiln.core.formats import require_known_format

DATASET_VERSION = 1
ROLES = ("early", "middle", "late", "final")
MANIFEST = "manifest.json"
REPORT_FOLDER = "report"
PRIVATE = ".kiln"
READERS_LOCK = f"{PRIVATE}/readers"
RETIRED = f"{PRIVATE}/retired"


class DamagedManifestError(InputError):
    """The manifest is not JSON."""


def item_path(root: Path, family: str, prompt_id: int) -> Path:
    return root / family / f"prompt_{prompt_id:04d}.pt"


def staged_path(root: Path, family: str, prompt_id: int) -> Path:
    return item_path(root / PRIVATE / "staged", family, prompt_id)


def record_path(root: Path, family: str, prompt_id: int) -> Path:
    return item_path(root / PRIVATE / "records", family, prompt_id).with_suffix(".json")


def retired_path(root: Path, checksum: str) -> Path:
    return root / RETIRED / f"{checksum}.pt"


def read_manifest(root: Path) -> dict[str, Any] | None:
    path = root / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise DamagedManifestError(
            f"{path} is not valid JSON ({error}). Move it away and run `tensorkiln probe` again."
        ) from error
    if isinstance(manifest, dict) and "dataset_version" in manifest:
        require_known_format(path, manifest["dataset_version"], DATASET_VERSION)
        entries = manifest.get("inventory")
        if isinstance(entries, list) and all(map(_is_entry, entries)):
            return manifest
    raise InputError(f"{path} is not the manifest of a probe dataset. Choose another folder.")


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and entry.keys() >= {"family", "prompt_id", "bytes", "roles"}
