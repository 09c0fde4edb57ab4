"""Plan: compare the snapshots with what is stored. Reads only, and imports no torch."""

import os
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tensorkiln.core.atomic import remove_temporaries
from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import Digests, digest_json, stamp_before_reading
from tensorkiln.core.locks import holding
from tensorkiln.core.records import read_record, write_record
from tensorkiln.probes.manifest import (
    PRIVATE,
    DamagedManifestError,
    item_path,
    read_manifest,
    record_path,
    staged_path,
)
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.sources import find_snapshots

ItemState = Literal["fresh", "built", "missing", "stale", "refused", "absent", "waiting"]
"""fresh: published. built: checked, not yet published. missing: never built. stale: out of date
or damaged. refused: failed a check. absent: required, with no snapshot. waiting: left out."""
_DIGESTS = f"{PRIVATE}/digests.json"


@dataclass
class Item:
    family: str
    prompt_id: int
    sources: list[Path]
    state: ItemState = "missing"
    reason: str = "not built yet"
    record: dict[str, Any] = field(default_factory=dict)
    """What its build found: fingerprints, and then either `problems` or the file's description."""
    staged: bool = False
    """Whether its file has yet to be renamed. An interrupted publish may have got that far."""

    @property
    def name(self) -> str:
        return f"{self.family}/prompt_{self.prompt_id:04d}"

    @property
    def is_good(self) -> bool:
        return self.state in ("fresh", "built")

    @property
    def needs_build(self) -> bool:
        return self.state in ("missing", "stale", "refused")


@dataclass
class Plan:
    """Every family's items. `build` and `publish` move them on from state to state."""

    settings: ProbeSettings
    manifest: dict[str, Any] | None
    digests: Digests
    items: list[Item] = field(default_factory=list)

    @property
    def wanted(self) -> list[Item]:
        return [item for item in self.items if item.state != "waiting"]

    @property
    def removed(self) -> list[str]:
        """The items that the manifest lists, and that are no longer wanted."""
        entries = self.manifest["inventory"] if self.manifest else []
        listed = {Item(entry["family"], entry["prompt_id"], []).name for entry in entries}
        return sorted(listed - {item.name for item in self.wanted})

    def vouch(self, path: Path, checksum: str) -> None:
        """Spare the next plan from reading a file that was only renamed since its checksum."""
        entry = {"stamp": stamp_before_reading(path), "digest": checksum}
        self.digests.seen[os.path.abspath(path)] = entry


def plan(settings: ProbeSettings, only: Container[int] | None = None) -> Plan:
    """Prompts outside `only` wait, so that several runs can keep to one set of prompts."""
    root = settings.output_root
    result = Plan(settings, _own_manifest(root), Digests(read_record(root / _DIGESTS)))
    families = settings.every_family()
    found = {name: find_snapshots(family) for name, family in families.items()}
    if settings.max_prompts == "all":
        prompt_ids = sorted(set().union(*found.values()))
    else:
        prompt_ids = list(range(settings.max_prompts))
    entries = result.manifest["inventory"] if result.manifest else []
    published = {(entry["family"], entry["prompt_id"]): entry for entry in entries}

    for name, family in families.items():
        for prompt_id in prompt_ids:
            item = Item(name, prompt_id, found[name].get(prompt_id, []))
            lacking = [other for other in found if prompt_id not in found[other]]
            if lacking and settings.max_prompts == "all":
                item.state, item.reason = "waiting", f"no snapshot yet from {', '.join(lacking)}"
            elif only is not None and prompt_id not in only and settings.max_prompts == "all":
                item.state, item.reason = "waiting", "arrived after the plan was made"
            elif not item.sources:
                item.state = "absent"
                item.reason = f"no snapshot among {family.files}"
            else:
                _judge(result, item, published.get((name, prompt_id), {}))
            result.items.append(item)
    return result


@contextmanager
def writing(settings: ProbeSettings, only: Container[int] | None = None) -> Iterator[Plan]:
    """Become the dataset's only writer, and plan."""
    root = settings.output_root
    # Refuse a foreign folder or a mistyped root before anything is created.
    _own_manifest(root)
    read_record(root / _DIGESTS)
    for family in settings.every_family().values():
        find_snapshots(family)
    with holding(root / PRIVATE / "lock"):
        remove_temporaries(root / PRIVATE)
        current = plan(settings, only)
        try:
            yield current
        finally:
            with suppress(OSError):  # only a cache, and a full disk has its own error on the way
                known = read_record(root / _DIGESTS)
                seen = (known | current.digests.seen).items()
                if (kept := {path: one for path, one in seen if os.path.exists(path)}) != known:
                    write_record(root / _DIGESTS, kept)


def fingerprints(settings: ProbeSettings, name: str, digests: Iterable[str]) -> dict[str, Any]:
    """All that an item depends on. Paths are no part of it, so snapshots may be moved."""
    family = settings.every_family()[name]
    recipe = family.model_dump(exclude={"root"})
    recipe |= {"chunks": settings.chunks, "steps": settings.steps}
    if family.grid:
        recipe["max_tokens"] = settings.max_tokens
    return {"settings_fingerprint": digest_json(recipe), "source_fingerprints": sorted({*digests})}


def _own_manifest(root: Path) -> dict[str, Any] | None:
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file. Give a folder as the output root.")
    try:
        return read_manifest(root)
    except DamagedManifestError:
        if (root / PRIVATE / "records").is_dir():
            return None  # ours, and the records restore it
        raise


def _judge(plan: Plan, item: Item, published: dict[str, Any]) -> None:
    where = plan.settings.output_root, item.family, item.prompt_id
    last_build = read_record(record_path(*where)).get("item", {})
    known = [record for record in (published, last_build) if "source_fingerprints" in record]
    if not known:
        if published:
            item.state, item.reason = "stale", "written by another program, with no fingerprints"
        return

    def holds(path: Path, record: dict[str, Any]) -> bool:
        return path.is_file() and plan.digests.of(path) == record["checksum"]

    wanted = fingerprints(plan.settings, item.family, map(plan.digests.of, item.sources))
    matching = [record for record in known if wanted.items() <= record.items()]
    for record in matching:
        if "problems" in record:
            item.state, item.reason = "refused", " ".join(record["problems"].values())
        elif record is published and holds(item_path(*where), record):
            item.state, item.reason = "fresh", ""
        elif holds(staged_path(*where), record):
            item.state, item.reason, item.staged = "built", "not published yet", True
        elif holds(item_path(*where), record):
            item.state, item.reason = "built", "not published yet"
        else:
            continue
        item.record = record
        return

    item.state = "stale"
    if matching:
        item.reason = "its file is damaged or gone"
    elif known[0]["settings_fingerprint"] != wanted["settings_fingerprint"]:
        item.reason = "the settings changed"
    else:
        item.reason = "its snapshot changed"
