"""Build: normalise items, check them, and stage them for the next publish."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from tensorkiln.core.files.atomic import replacing, require_space
from tensorkiln.core.files.records import write_record
from tensorkiln.core.fingerprint import digest_file, stamp
from tensorkiln.core.progress import progress
from tensorkiln.probes.read.manifest import PRIVATE, ROLES, record_path, staged_path
from tensorkiln.probes.read.unpickle import load_plain
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.write.normalise import (
    Content,
    UnusableSnapshotError,
    first_difference,
    first_mismatch,
    normalise,
)
from tensorkiln.probes.write.plan import Item, ProbePlan, fingerprints

# Two items compute while a third, already out of memory, waits for the disk.
_ITEMS_IN_FLIGHT = 3
_IN_MEMORY = threading.Semaphore(2)


def build(plan: ProbePlan, items: Sequence[Item]) -> Iterator[Item]:
    """Give each item once it is built or refused: a bad snapshot does not stop the others."""
    # Prompts differ in length, so the space for those that are left goes by their snapshots' sizes.
    sizes = {item.name: _snapshot_bytes(item) for item in items}
    left: Counter[str] = Counter()
    for item in items:
        left[item.family] += sizes[item.name]
    pool = ThreadPoolExecutor(_ITEMS_IN_FLIGHT)
    try:
        futures = {}
        for item in items:
            items_left = left[item.family] / sizes[item.name]
            futures[pool.submit(_build_item, plan, item, items_left)] = item
            left[item.family] -= sizes[item.name]
        with progress("Normalising", len(items), "items") as advance:
            for future in as_completed(futures):
                future.result()
                advance(1)
                yield futures[future]
    finally:
        pool.shutdown(cancel_futures=True)
    for item in items:
        staged = staged_path(plan.settings.output_root, item.family, item.prompt_id)
        if item.state == "built":
            plan.vouch(staged, item.record["checksum"])


def _snapshot_bytes(item: Item) -> int:
    try:
        return max(item.sources[0].stat().st_size, 1)
    except FileNotFoundError:  # its build says so
        return 1


def _build_item(plan: ProbePlan, item: Item, left_in_family: float) -> None:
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
    except UnusableSnapshotError as refusal:
        record["problems"] = refusal.problems
    except FileNotFoundError:
        if all(path.exists() for path in item.sources):  # else it is told as a change
            raise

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
    settings: ProbeSettings, item: Item, sources: list[Path], path: Path, left_in_family: float
) -> dict[str, Any]:
    """Write the item to `path`, and describe it."""
    first, *others = sources
    normalised = normalise(settings, item.family, item.prompt_id, first)
    for other in others:
        twin = normalise(settings, item.family, item.prompt_id, other)
        if where := first_difference(normalised, twin):
            problem = f"{first} and {other} differ in {where}. Remove the wrong one."
            raise UnusableSnapshotError({"duplicates_agree": problem})

    content = normalised.content
    item_bytes = sum(features.nbytes for features in content["features"].values())
    require_space(settings.output_root, round(left_in_family * item_bytes))
    _save(content, path)
    if place := first_mismatch(load_plain(path, mmap=True), normalised):
        problem = f"{first} and the item written from it differ at {place}. Run again."
        raise UnusableSnapshotError({"items_equal_snapshots": problem})
    shapes = {role: list(features.shape) for role, features in content["features"].items()}
    timesteps = content["timesteps"]
    described = {
        "bytes": path.stat().st_size,
        "checksum": digest_file(path),
        "prompt": content["prompt"],
        "shape": list(shapes.values())[-1],
        "coords_count": len(content["coords"]),
        "timesteps_count": timesteps.shape[-1] if normalised.options else timesteps.size,
    }
    if normalised.options:
        return described | {"shapes": shapes, "recorder": normalised.options}
    return described if tuple(shapes) == ROLES else described | {"shapes": shapes}


def _save(content: Content, path: Path) -> None:
    # Given a path, torch would put the temporary name into the bytes and hide a full disk.
    with path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError | KeyboardInterrupt):
                raise error.__context__ from None
            raise
