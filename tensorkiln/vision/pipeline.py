"""Media files as rows of the embedding store. Planning reads headers, and imports no torch."""

import os
import stat
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

import pyarrow as pa

from tensorkiln.core.fingerprint import Digests, Stamps, digest_json, stamp, stamps_of
from tensorkiln.core.hub import find_model
from tensorkiln.core.progress import log, progress
from tensorkiln.core.records import Json
from tensorkiln.core.wording import listing
from tensorkiln.store.pipeline import Encoder, Memory, Pipeline, Survey
from tensorkiln.store.rows import SOURCE_COLUMNS, Layout, Refusal, Row
from tensorkiln.vision import checkpoint
from tensorkiln.vision.preprocessing import Kind, Preprocessing, UnreadableError
from tensorkiln.vision.settings import MediaSettings
from tensorkiln.vision.sources import MediaFile, find_media

Item = TypeVar("Item")
Result = TypeVar("Result")

_NO_CONTENT = "unreadable"
_FILES_AT_ONCE = 256
_WILL_FAIL = "These files cannot be used. A run encodes the others, but does not publish:"


def _stamps(settings: MediaSettings) -> Stamps:
    """A table is read here too, since the files that it lists may change while it does not."""
    sources = find_media(settings.media)
    return (
        stamps_of(sources.tables)
        | {file.path: _stamp_or_none(file.path) for file in sources.files}
        | dict.fromkeys(sources.problems)
    )


def _survey(settings: MediaSettings, memory: Memory) -> Survey:
    sources = find_media(settings.media)
    for notice in sources.notices:
        log.warning("%s", notice)
    model = find_model(settings.model, settings.revision, memory.job.get("model"))
    architecture = checkpoint.read_architecture(model)
    preprocessing = checkpoint.read_preprocessing(model, architecture, settings)
    recipe = {
        "preprocessing": preprocessing.model_dump(mode="json"),
        "architecture": architecture.model_dump(),
        "weights": checkpoint.digest_weights(checkpoint.find_tensors(model, architecture)),
    }
    files = sources.files
    problems: dict[str, str] = {}
    keys = _each(partial(_key, digests=memory.digests, problems=problems), files, "Hashing")
    columns = [[file.id for file in files], keys]
    columns += [[file.path for file in files], [file.origin for file in files]]

    def measure(rows: pa.Table) -> list[tuple[int, str | None] | Refusal]:
        def one(row: Json) -> tuple[int, str | None] | Refusal:
            if row["key"] in problems:
                return Refusal(problems[row["key"]])
            return _measure(Path(row["source"]), row["key"], preprocessing, memory.digests)

        measures = _each(one, rows.select(["key", "source"]).to_pylist(), "Reading headers")
        reasons = [measure.reason for measure in measures if isinstance(measure, Refusal)]
        if (so_far := sources.problems + reasons) and settings.on_error == "fail":
            log.warning(listing(_WILL_FAIL, so_far))
        return measures

    return Survey(
        identity=recipe | {"store_dtype": settings.store_dtype},
        job=recipe | {"model": asdict(model), "store_dtype": settings.store_dtype},
        layout=Layout(settings.store_dtype, architecture.llm_hidden_size),
        rows=pa.table(columns, SOURCE_COLUMNS),
        measure=measure,
        skipped=sources.problems,
        # Some damage shows only in decoding, and one list of all bad files is worth the wait.
        refuse_early=False,
    )


def _load_encoder(job: Json, settings: MediaSettings, trial: Sequence[Row]) -> Encoder:
    from tensorkiln.vision.file_encoder import FileEncoder

    return FileEncoder(job, settings)


def _stamp_or_none(path: str) -> str | None:
    try:
        return stamp(path)
    except OSError:  # the survey says why, with the other bad files
        return None


def _key(file: MediaFile, digests: Digests, problems: dict[str, str]) -> str:
    """A file without content gets a key too, so that its id never keeps an older tensor."""
    try:
        if stat.S_ISREG(os.stat(file.path).st_mode):
            return f"{file.kind}:{digests.of(Path(file.path))}"
        reason = "not a file"
    except OSError as error:
        reason = error.strerror or str(error)
    key = f"{_NO_CONTENT}:{digest_json(file.path)}"
    problems[key] = f"{reason} ({file.path})"
    return key


def _measure(
    path: Path, key: str, preprocessing: Preprocessing, digests: Digests
) -> tuple[int, str] | Refusal:
    from tensorkiln.vision.media import Media, holding_content

    try:
        with holding_content(path, key, digests):
            media = Media.probe(path, cast(Kind, key.partition(":")[0]), preprocessing)
    except UnreadableError as error:
        return Refusal(f"{error} ({path})")
    return preprocessing.tokens(media.grid_thw), media.model_dump_json(exclude_none=True)


def _each(work: Callable[[Item], Result], items: Sequence[Item], title: str) -> list[Result]:
    """In threads, since on a cluster's file system most of the time goes to waiting."""
    results: list[Result] = []
    with ThreadPoolExecutor(8) as pool, progress(title, len(items), "files") as advance:
        for start in range(0, len(items), _FILES_AT_ONCE):
            for result in pool.map(work, items[start : start + _FILES_AT_ONCE]):
                results.append(result)
                advance(1)
    return results


MEDIA = Pipeline("media", "items", _stamps, _survey, _load_encoder)
