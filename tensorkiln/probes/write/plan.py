"""Plan: compare the snapshots with what is stored. Reads only, and imports no torch."""

import os
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tensorkiln.core.files.records import read_record, write_record
from tensorkiln.core.fingerprint import Digests, digest_json, stamp_before_reading
from tensorkiln.core.wording import some
from tensorkiln.probes.read.manifest import MANIFEST, PRIVATE, item_path, record_path, staged_path
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.snapshots.sources import Snapshots, find_snapshots, misplaced_snapshots
from tensorkiln.probes.write.folder import locked, own_manifest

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
class ProbePlan:
    """Every family's items. `build` and `publish` move them on from state to state."""

    settings: ProbeSettings
    manifest: dict[str, Any] | None
    digests: Digests
    items: list[Item] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """A warning for each file or setting that has no effect."""
    damage: str | None = None
    """What is wrong with the manifest, which the next publish restores."""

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


def plan(settings: ProbeSettings, only: Container[int] | None = None) -> ProbePlan:
    """Prompts outside `only` wait."""
    root = settings.output_root
    manifest, fault = own_manifest(root)
    families = settings.every_family()
    snapshots = {name: find_snapshots(family) for name, family in families.items()}
    result = ProbePlan(settings, manifest, Digests(read_record(root / _DIGESTS)))
    result.unused = _unused(settings, snapshots)
    result.damage = fault and f"{root / MANIFEST} is damaged ({fault})"
    found = {name: one.by_prompt for name, one in snapshots.items()}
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
                item.state, item.reason = "waiting", "its snapshots are still being written"
            elif not item.sources:
                item.state = "absent"
                item.reason = f"no snapshot among {family.files}"
            else:
                _judge(result, item, published.get((name, prompt_id), {}))
            result.items.append(item)
    return result


@contextmanager
def writing(settings: ProbeSettings, only: Container[int] | None = None) -> Iterator[ProbePlan]:
    """Become the dataset's only writer, and plan."""
    root = settings.output_root
    # Refuse a foreign folder or a mistyped root before anything is created.
    own_manifest(root)
    read_record(root / _DIGESTS)
    for family in settings.every_family().values():
        find_snapshots(family)
    with locked(root):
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
    recipe["chunks"], recipe["steps"] = settings.moments(family)
    if isinstance(family.layers, dict):  # a digest would lose their order
        recipe["layers"] = list(family.layers.items())
    if family.grid:
        recipe["max_tokens"] = settings.max_tokens
    return {"settings_fingerprint": digest_json(recipe), "source_fingerprints": sorted({*digests})}


def _unused(settings: ProbeSettings, found: dict[str, Snapshots]) -> list[str]:
    warnings = []
    if files := [str(path) for one in found.values() for path in one.unnumbered]:
        warnings.append(f"These are not used, since their names give no prompt: {some(files)}.")
    families = settings.every_family().values()
    roots = {os.path.realpath(family.root) for family in families}
    for family in families:
        # A folder within it may be a family of its own.
        others = roots - {os.path.realpath(family.root)}
        misplaced = misplaced_snapshots(family)
        if files := [str(one) for one in misplaced if os.path.realpath(one.parent) not in others]:
            warnings.append(
                f"These are not used, since only {family.files} is read: {some(files)}. Move or "
                "rename them, if they belong in the dataset."
            )
    if isinstance(limit := settings.max_prompts, int):
        later = {n for one in found.values() for n in one.by_prompt if n >= limit}
        if later:
            warnings.append(
                f"--max-prompts {limit} leaves out the snapshots of prompt {some(sorted(later))}. "
                "`all` takes every prompt that all families have."
            )
    has_grid = any(family.grid for family in families)
    if settings.max_tokens != ProbeSettings.model_fields["max_tokens"].default and not has_grid:
        warnings.append(
            "--max-tokens is not used: these snapshots have their own coords and tokens."
        )
    return warnings


def _judge(plan: ProbePlan, item: Item, published: dict[str, Any]) -> None:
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
        if record is last_build and "problems" in record:
            item.state, item.reason = "refused", " ".join(record["problems"].values())
        elif record is published and holds(item_path(*where), record):
            item.state, item.reason = "fresh", ""
        elif holds(staged_path(*where), record):
            item.state, item.reason, item.staged = "built", "not published yet", True
        elif holds(item_path(*where), record):
            item.state, item.reason = "built", "not published yet"
        else:
            continue
        # A build's record has a checksum of its own, and the manifest's copy of it has none.
        same_build = last_build in matching and last_build.get("checksum") == record.get("checksum")
        item.record = last_build if same_build else record
        return

    item.state = "stale"
    if matching:
        item.reason = "its file is damaged or gone"
    elif known[0]["settings_fingerprint"] != wanted["settings_fingerprint"]:
        item.reason = "the settings changed"
    else:
        item.reason = "its snapshot changed"
