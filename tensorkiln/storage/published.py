"""A probe dataset or a release in a bucket: its files below a version's name, and one pointer."""

import os
import time
from collections.abc import Container
from contextlib import nullcontext, suppress
from pathlib import Path

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files import atomic
from tensorkiln.core.files.paths import destination, require_writable
from tensorkiln.core.files.records import FORMAT, Json, sealed, unsealed
from tensorkiln.core.fingerprint import Digests, digest_file, digest_json, stamp
from tensorkiln.core.progress import in_threads, log
from tensorkiln.core.s3 import objects
from tensorkiln.core.status import Status
from tensorkiln.core.wording import some
from tensorkiln.storage.bucket import Bucket

POINTER = "current.json"
_UPLOADS = ".kiln/uploads/"  # an empty object for each version of ours: no other is deleted
_GRACE_SECONDS = 86_400
_READ_BYTES = 64 << 20


def is_sent(folder: Path) -> bool:
    """Also for a folder that is bound for no bucket."""
    if not (url := destination(folder)):
        return True
    record = read_pointer(url)[1]
    return record.get("stamps") == _stamps(folder) and not _lacking(url, record)


def send(folder: Path) -> dict[str, str]:
    """Publish it, if it is bound for a bucket. Gives the `url` of its files, for a result."""
    if not (url := destination(folder)):
        return {}
    record = read_pointer(url)[1] if is_sent(folder) else upload(folder, url)[0]
    log.info("In the bucket, its files are at %s/%s/", url, record["version"])
    return {"url": f"{url}/{record['version']}/"}


def unless_unsent(status: Status, name: str, folders: list[Path]) -> Status:
    if status.state != "fresh" or not (unsent := [one for one in folders if not is_sent(one)]):
        return status
    reasons = [f"{destination(folder)} lacks its latest files" for folder in unsent]
    return Status("stale", reasons, f"tensorkiln backfill {name}", status.counts)


def read_pointer(url: Path) -> tuple[bytes | None, Json]:
    with suppress(FileNotFoundError):
        data = objects.get(f"{url}/{POINTER}")[0]
        return data, unsealed(data, url / POINTER, FORMAT)
    return None, {}


def upload(folder: Path, url: Path, *, dry_run: bool = False) -> tuple[Json, list[str]]:
    """The new pointer, and the files that had to be sent."""
    bucket, stamps, digests = Bucket(url), _stamps(folder), Digests()
    files = {
        name: [(folder / name).stat().st_size, digests.of(folder / name)] for name in _names(folder)
    }
    version = digest_json(files)[:16]
    record: Json = {"version": version, "files": files, "stamps": stamps}
    with nullcontext() if dry_run else bucket.lease(".kiln/lock"):
        stored, old = read_pointer(url)
        ours = {f"{name}/" for name in bucket.list(_UPLOADS)}
        others = sorted(bucket.list("").keys() - ours - {".kiln/", *[POINTER] * bool(ours)})
        if bucket.stat(".kiln/head.json") or (others and not (old and ours)):
            raise InputError(f"{url} holds other objects ({some(others)}). Choose another prefix.")
        if old and (theirs := _kind(old["files"])) != _kind(files):
            raise InputError(f"{url} holds {theirs}. Choose another prefix.")
        lacking, usable = _lacking(url, record), old.get("files", {}).keys() - _lacking(url, old)
        same = {name for name in lacking if name in usable and old["files"][name] == files[name]}
        sent = sorted(set(lacking) - same)
        if dry_run:
            return record, sent

        def put(name: str) -> None:
            if name in same:
                objects.copy(f"{url}/{old['version']}/{name}", f"{url}/{version}/{name}")
                return
            with (folder / name).open("rb") as file:
                objects.put(f"{url}/{version}/{name}", file)

        bucket.write(_UPLOADS + version, [])
        list(in_threads(put, lacking, "Uploading", len(lacking)))
        if _stamps(folder) != stamps:  # what was sent may then not be what its name promises
            bucket.delete(f"{version}/{name}" for name in sent)
            raise KilnError(f"{folder} changed while it was being uploaded. Run again.")
        retired = old.get("retired", {}) | ({old["version"]: time.time()} if old else {})
        recent = {one: at for one, at in retired.items() if time.time() - at < _GRACE_SECONDS}
        record["retired"] = {one: at for one, at in recent.items() if one != version}
        if not bucket.swap(POINTER, stored, sealed(record | {"at": time.time()}, FORMAT)):
            raise KilnError(f"Another writer published {url} meanwhile. Run again.")
        for own in bucket.list(_UPLOADS).keys() - {version, *recent}:
            names = [name for name, _ in objects.listing(f"{url}/{own}/", deep=True)]
            bucket.delete([*(f"{own}/{name}" for name in names), _UPLOADS + own])
    return record, sent


def download(url: Path, folder: Path, *, dry_run: bool = False) -> tuple[Json, list[str]]:
    """Into a folder that appears whole. Until then, its files wait beside it for another try."""
    record, partial = read_pointer(url)[1], folder.with_name(f".{folder.name}.partial")
    files: dict[str, list[object]] = record["files"]

    def is_sound(path: Path, name: str) -> bool:
        return path.is_file() and digest_file(path) == files[name][1]

    if folder.is_dir() and any(folder.iterdir()):
        if set(_names(folder)) == files.keys() and all(
            is_sound(folder / one, one) for one in files
        ):
            return record, []
        raise InputError(f"{folder} holds other files. Choose a new folder.")
    if folder == Path.cwd():  # replacing it would leave the user's shell in a deleted folder
        raise InputError(f"{folder} is the working folder. Name a new one within it.")
    if outside := [name for name in files if os.path.isabs(name) or ".." in name.split("/")]:
        raise KilnError(f"{url}/{POINTER} names files outside its folder: {some(outside)}.")
    require_writable(folder)
    lacking = [name for name in files if not is_sound(partial / name, name)]
    if dry_run:
        return record, lacking

    def get(name: str) -> None:
        remote, path = Bucket(url).open(f"{record['version']}/{name}"), partial / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file, suppress(FileNotFoundError):
            size = record["files"][name][0]
            for offset in range(0, size, _READ_BYTES):
                file.write(remote.read(offset, min(_READ_BYTES, size - offset)))
        if not is_sound(path, name):
            raise KilnError(
                f"{url}: its {name} is lost or damaged. Delete that object, and publish again."
            )
        atomic.sync(path)

    list(in_threads(get, lacking, "Downloading", len(lacking)))
    for name in set(_names(partial)) - files.keys():  # of an earlier version
        (partial / name).unlink()
    atomic.commit(partial, folder)
    return record, lacking


def _kind(files: Container[str]) -> str:
    return "a release" if "conversion.json" in files else "a probe dataset"


def _names(folder: Path) -> list[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(
        path.as_posix() for path in paths if not any(p.startswith(".") for p in path.parts)
    )


def _stamps(folder: Path) -> str:
    return digest_json({name: stamp(folder / name) for name in _names(folder)})


def _lacking(url: Path, record: Json) -> list[str]:
    if not record:
        return []
    there = {
        name: found.size
        for name, found in objects.listing(f"{url}/{record['version']}/", deep=True)
    }
    return [name for name, (size, _) in record["files"].items() if there.get(name) != size]
