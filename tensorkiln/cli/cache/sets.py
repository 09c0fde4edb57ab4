"""The `cache` commands that work otherwise on a training set."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.cli.shared.output import show
from tensorkiln.core.checks import require_passed
from tensorkiln.core.files.paths import output_path
from tensorkiln.core.wording import counted
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.rows import TRAINING_SET
from tensorkiln.store.format.tags import read_tags
from tensorkiln.store.format.versions import list_versions, open_version
from tensorkiln.training.format import open_set, pins_of

if TYPE_CHECKING:
    from tensorkiln.store.upkeep.repair import Repair


def is_set(dir: Path) -> bool:
    folder = Folder(output_path(dir))
    versions = (open_version(folder, name) for name in list_versions(folder))
    return next((one.spec.pipeline for one in versions if one is not None), "") == TRAINING_SET


def info(dir: Path, *, as_json: bool) -> None:
    folder = Folder(output_path(dir))
    current, tags = open_set(folder, None), read_tags(folder)
    setup = current.spec.setup
    caches = {
        name: {"path": str(pin.folder(folder.root, setup).root), "version": pin.version}
        for name, pin in pins_of(setup).items()
    }
    versions = [
        {"version": name, "current": name == current.version}
        | {"tags": [tag for tag in tags if tags[tag] == name]}
        for name in list_versions(folder)
    ]
    lines = [
        f"{dir}: a training set for {setup['model']['name']}, "
        f"with {counted(len(current), 'samples')}",
        *(f"cache {name}: {one['path']}, version {one['version']}" for name, one in caches.items()),
        "versions:",
    ]
    for name in list_versions(folder):
        notes = [f"tag {tag!r}" for tag in tags if tags[tag] == name]
        notes += ["current"] * (name == current.version)
        lines.append(f"  {name}: {', '.join(notes) or 'replaced'}")
    facts = {"pipeline": TRAINING_SET, "version": current.version, "rows": len(current)}
    facts |= {"model": setup["model"], "caches": caches, "versions": versions}
    show(facts, "\n".join(lines), as_json=as_json)


def verify(dir: Path, *, as_json: bool) -> None:
    from tensorkiln.training.upkeep import verify_set

    folder = Folder(output_path(dir))
    checks, current = verify_set(folder), open_set(folder, None)
    repairing = shlex.join(["tensorkiln", "cache", "repair", str(dir)])
    require_passed(f"{dir} is damaged. Repair it with `{repairing}`.", checks)
    result = {"version": current.version, "rows": len(current), "tags": list(read_tags(folder))}
    text = f"{dir} is intact: {counted(len(current), 'samples')} of version {current.version}."
    show(result | {"checks": [asdict(check) for check in checks]}, text, as_json=as_json)


def repair(dir: Path, repair_one: Callable[[Path], Repair], *, dry_run: bool) -> Repair:
    from tensorkiln.store.upkeep.repair import Repair
    from tensorkiln.training.upkeep import caches_of, require_caches, restore_set

    folder = Folder(output_path(dir), dry_run)
    done = Repair(open_set(folder, None).version, {}, [], restore_set(folder))
    for cache in caches_of(folder):
        own, name = repair_one(cache.root), cache.root.name
        done.damaged |= {f"{name}/{shard}": problem for shard, problem in own.damaged.items()}
        done.restored += [f"{name}/{one}" for one in own.restored]
        done.ids += own.ids
        done.encoded += own.encoded
        done.copied += own.copied
    if not (dry_run and done.restored):
        require_caches(folder)
    return done
