"""Publish: give staged items their names, then replace the manifest."""

import os
from pathlib import Path
from typing import Any

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.atomic import remove, sync, write_json
from tensorkiln.core.files.locks import opened_lock, try_lock
from tensorkiln.core.files.records import write_record
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.progress import log
from tensorkiln.core.wording import listing
from tensorkiln.probes.read.manifest import (
    DATASET_VERSION,
    MANIFEST,
    PRIVATE,
    PUBLISHED,
    READERS_LOCK,
    RETIRED,
    item_path,
    retired_path,
    shapes_of,
    staged_path,
)
from tensorkiln.probes.write.checks import dataset_checks, item_checks, require_good
from tensorkiln.probes.write.plan import Item, ProbePlan


def publish(plan: ProbePlan) -> bool:
    """Whether anything changed. Refuses unless every wanted item has been built and is good."""
    root = plan.settings.output_root
    require_prompts(plan)
    require_good(item_checks(plan.wanted) + dataset_checks(plan.wanted))
    if unbuilt := [f"{item.name}: {item.reason}" for item in plan.wanted if item.needs_build]:
        raise KilnError(listing("Nothing was published. Build these items first:", unbuilt))

    changed = not is_published(plan)
    built = [item for item in plan.wanted if item.staged]
    with opened_lock(root / READERS_LOCK) as readers:
        for item in built:
            _install(plan, item)
        for family in {item.family for item in built}:
            sync(root / family)
        if changed:
            plan.manifest = wanted_manifest(plan)
            write_json(root / MANIFEST, plan.manifest, staging=root / PRIVATE)
            write_record(root / PUBLISHED, {"manifest": digest_json(plan.manifest)})
            if plan.damage:
                log.warning("%s. It has been restored.", plan.damage)
        if try_lock(readers):
            remove(root / RETIRED)
    for item in built:
        plan.vouch(item_path(root, item.family, item.prompt_id), item.record["checksum"])
    for item in plan.wanted:
        item.state, item.reason, item.staged = "fresh", "", False
        staged_path(root, item.family, item.prompt_id).unlink(missing_ok=True)
    return changed


def require_prompts(plan: ProbePlan) -> None:
    """A mistyped root must not give an empty dataset."""
    if not plan.wanted:
        counts = [
            f"{family.files}: "
            f"{sum(bool(item.sources) for item in plan.items if item.family == name):,} prompts"
            for name, family in plan.settings.every_family().items()
        ]
        problem = "No prompt has a snapshot in every family. Give the folders that hold the files:"
        raise InputError(listing(problem, counts))


def is_published(plan: ProbePlan) -> bool:
    fresh = all(item.state == "fresh" for item in plan.wanted)
    return fresh and plan.manifest == wanted_manifest(plan)


def wanted_manifest(plan: ProbePlan) -> dict[str, Any]:
    settings, families = plan.settings, plan.settings.every_family().values()
    counts = {settings.moments(family) for family in families}
    chunks, steps = counts.pop() if len(counts) == 1 else (settings.chunks, settings.steps)
    # Version 1 wherever it is enough, so that older readers go on opening the dataset.
    needs_newest = any("shapes" in item.record for item in plan.wanted)
    return {
        "dataset_version": DATASET_VERSION if needs_newest else 1,
        "prompt_ids": sorted({item.prompt_id for item in plan.wanted}),
        "chunks": chunks,
        "steps": steps,
        "max_tokens": settings.max_tokens,
        "roles": list({role: None for item in plan.wanted for role in shapes_of(item.record)}),
        "source_roots": {name: str(f.root) for name, f in settings.every_family().items()},
        "inventory": [_entry(settings.output_root, item) for item in plan.wanted],
    }


def _entry(root: Path, item: Item) -> dict[str, Any]:
    documented = {
        "family": item.family,
        "prompt_id": item.prompt_id,
        "path": str(item_path(root, item.family, item.prompt_id)),
        "bytes": item.record["bytes"],
        "roles": sorted(shapes_of(item.record)),
    }
    return documented | {key: item.record[key] for key in item.record if key not in documented}


def _install(plan: ProbePlan, item: Item) -> None:
    root = plan.settings.output_root
    staged = staged_path(root, item.family, item.prompt_id)
    final = item_path(root, item.family, item.prompt_id)
    final.parent.mkdir(exist_ok=True)
    if final.exists():
        _retire(final, retired_path(root, plan.digests.of(final)))
    staged.replace(final)


def _retire(item: Path, retired: Path) -> None:
    """Keep the old bytes for readers of the old manifest: open ones, and all after a crash."""
    retired.parent.mkdir(exist_ok=True)
    if not retired.exists():
        try:
            os.link(item, retired)
        except OSError:  # a file system without hard links
            item.replace(retired)
        sync(retired.parent)
