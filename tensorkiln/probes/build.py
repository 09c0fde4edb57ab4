"""Build: normalise items, check them, and stage them for the next publish."""

import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from tensorkiln.core.atomic import replacing, require_space
from tensorkiln.core.fingerprint import digest_file, stamp
from tensorkiln.core.progress import progress
from tensorkiln.core.records import write_record
from tensorkiln.probes.manifest import PRIVATE, record_path, staged_path
from tensorkiln.probes.normalise import (
    Content,
    RefusedError,
    first_difference,
    first_mismatch,
    normalise,
)
from tensorkiln.probes.plan import Item, Plan, fingerprints
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.unpickle import load_plain

# Two items compute while a third, already out of memory, waits for the disk.
_ITEMS_IN_FLIGHT = 3
_IN_MEMORY = threading.Semaphore(2)


def build(plan: Plan, items: Sequence[Item]) -> None:
    """Leave each item built or refused: a bad snapshot does not stop the others."""
    left = Counter(item.family for item in items)
    pool = ThreadPoolExecutor(_ITEMS_IN_FLIGHT)
    try:
        futures = []
        for item in items:
            futures.append(pool.submit(_build_item, plan, item, left[item.family]))
            left[item.family] -= 1
        with progress("Normalising", len(items), "items") as advance:
            for future in as_completed(futures):
                future.result()
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    for item in items:
        staged = staged_path(plan.settings.output_root, item.family, item.prompt_id)
        if item.state == "built":
            plan.vouch(staged, item.record["checksum"])


def _build_item(plan: Plan, item: Item, left_in_family: int) -> None:
    root = plan.settings.output_root
    stamps = {path: stamp(path) for path in item.sources}
    distinct = {plan.digests.of(path): path for path in item.sources}
    record = fingerprints(plan.settings, item.family, distinct)
    staged = staged_path(root, item.family, item.prompt_id)
    staged.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(staged, staging=root / PRIVATE) as temporary, _IN_MEMORY:
            sources = list(distinct.values())
            record |= _write_checked(plan.settings, item, sources, temporary, left_in_family)
    except RefusedError as refusal:
        record["problems"] = refusal.problems

    if changed := [path for path in item.sources if stamp(path) != stamps[path]]:
        # With no record, whatever was staged belongs to no fingerprint and is never published.
        problem = f"{changed[0]} changed while it was being read. Run again once it is complete."
        record = {"problems": {"snapshots_steady": problem}}
    else:
        write_record(
            record_path(root, item.family, item.prompt_id), {"item": record}, root / PRIVATE
        )
    item.record = record
    if "problems" in record:
        item.state, item.reason = "refused", " ".join(record["problems"].values())
    else:
        item.state, item.reason, item.staged = "built", "not published yet", True


def _write_checked(
    settings: ProbeSettings, item: Item, sources: list[Path], path: Path, left_in_family: int
) -> dict[str, Any]:
    """Write the item to `path`, and describe it."""
    layers = settings.every_family()[item.family].layers
    first, *others = sources
    content, records = normalise(settings, item.family, item.prompt_id, first)
    for other in others:
        twin, _ = normalise(settings, item.family, item.prompt_id, other)
        if where := first_difference(content, twin, layers):
            problem = f"{first} and {other} differ in {where}. Remove the wrong one."
            raise RefusedError({"duplicates_agree": problem})

    item_bytes = sum(features.nbytes for features in content["features"].values())
    require_space(settings.output_root, left_in_family * item_bytes)
    _save(content, path)
    if place := first_mismatch(load_plain(path, mmap=True), records, layers):
        problem = f"{first} and the item written from it differ at {place}. Run again."
        raise RefusedError({"items_equal_snapshots": problem})
    return {
        "bytes": path.stat().st_size,
        "checksum": digest_file(path),
        "prompt": content["prompt"],
        "shape": list(content["features"]["final"].shape),
        "coords_count": len(content["coords"]),
        "timesteps_count": content["timesteps"].size,
    }


def _save(content: Content, path: Path) -> None:
    # Given a path, torch would put the temporary name into the bytes and hide a full disk.
    with path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError | KeyboardInterrupt):
                raise error.__context__ from None
            raise
