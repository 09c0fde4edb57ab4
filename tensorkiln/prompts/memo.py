"""Parse results kept between runs, so that an unchanged file is not parsed again.

An entry is an Arrow file named `<group>.<checksum>.arrow`. A large file is a group of its own and
all small files share one. Each row carries the key of its file's path, stamp and options, so a
stale row, like an entry of another format, simply matches nothing.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tensorkiln.core import atomic
from tensorkiln.core.fingerprint import (
    digest_file,
    digest_json,
    require_unchanged,
    stamp,
    stamp_before_reading,
)
from tensorkiln.core.progress import progress
from tensorkiln.core.sources import SourceFile
from tensorkiln.prompts.parse import Kind, parse
from tensorkiln.prompts.selection import select
from tensorkiln.prompts.settings import PromptSettings, is_caption

FORMAT = 1
"""Raise it whenever some file would be parsed differently."""
SMALL_FILE_BYTES = 256_000
_BATCH_ROWS = 8_192
_SCHEMA = pa.schema(
    {
        "key": pa.binary(16),
        "kind": pa.int8(),
        "line": pa.int64(),
        "id": pa.large_string(),
        "variant": pa.int32(),
        "text": pa.large_string(),
    }
)


class _Source(NamedTuple):
    position: int
    file: SourceFile
    stamp: str
    key: bytes

    @property
    def changed_ns(self) -> int:
        return int(self.stamp.rpartition(":")[2])


class Memo:
    def __init__(self, folder: Path | None, settings: PromptSettings, *, keep: bool) -> None:
        self.parsed_files = 0
        self._folder, self._settings = folder, settings
        self._keep = keep and folder is not None
        self._options = digest_json(
            [settings.id_column, settings.prompt_column, settings.variants, settings.encoding]
        )
        entries = folder.glob("*.arrow") if folder else ()
        self._entries = {entry.name.partition(".")[0]: entry for entry in entries}
        self._used: set[Path] = set()

    def findings(self, files: Sequence[SourceFile], *, override: bool) -> pa.Table:
        """Every file's findings in order. The column `file` is an index into `files`."""
        here = os.getcwd()
        groups: dict[str, list[_Source]] = {}
        for index, file in enumerate(files):
            now = stamp(file.location) or "0"
            path = os.path.join(here, file.location)
            caption = file.below if is_caption(file) else ""
            key = xxhash.xxh3_128_digest(os.fsencode(f"{self._options}\0{path}\0{caption}\0{now}"))
            small = int(now.partition(":")[0]) < SMALL_FILE_BYTES
            groups.setdefault("" if small else path, []).append(_Source(index, file, now, key))
        tables = [
            self._updated(digest_json([FORMAT, override, name]), sources, override)
            for name, sources in groups.items()
        ]
        return _in_order(pa.concat_tables(tables).drop_columns("key"))

    def remove_unused(self) -> None:
        if self._keep and self._folder:
            atomic.remove_temporaries(self._folder)
            for entry in set(self._folder.glob("*.arrow")) - self._used:
                atomic.remove(entry)

    def _updated(self, group: str, sources: list[_Source], override: bool) -> pa.Table:
        stored = self._load(group)
        keys = pa.array((source.key for source in sources), pa.binary(16))
        # A file that failed is read again: how far it was read depended on --max-skipped.
        failed = stored["key"].filter(pc.equal(stored["kind"], Kind.BAD_FILE))
        usable = pc.and_not(pc.is_in(stored["key"], keys), pc.is_in(stored["key"], failed))
        table = select(stored, np.flatnonzero(usable.to_numpy()))
        known = pc.is_in(keys, table["key"]).to_numpy(zero_copy_only=False)
        missing = [sources[at] for at in np.flatnonzero(~known)]
        fresh = pa.Table.from_batches(_batches(self._parse(missing, override)), _SCHEMA)

        table = pa.concat_tables([table, fresh])
        indices = pa.array((source.position for source in sources), pa.int32())
        files = pc.take(indices, pc.index_in(table["key"], keys))
        table = _in_order(table.append_column("file", files))
        if missing or len(table) != len(stored):
            self._save(group, table.drop_columns("file"))
        else:
            self._used.add(self._entries[group])
        return table

    def _parse(self, sources: list[_Source], override: bool) -> Iterator[tuple[object, ...]]:
        if not sources:
            return
        # One wait, for the file that changed last, makes every stamp safe to compare.
        stamp_before_reading(max(sources, key=lambda source: source.changed_ns).file.path)
        with progress("Reading prompts", len(sources), "files") as advance:
            for source in sources:
                for finding in parse(source.file, self._settings, override=override):
                    yield source.key, *finding
                require_unchanged(source.file.path, source.stamp)
                self.parsed_files += 1
                advance(1)

    def _load(self, group: str) -> pa.Table:
        entry = self._entries.get(group)
        try:
            if entry and entry.name == f"{group}.{digest_file(entry)}.arrow":
                with pa.memory_map(str(entry)) as mapped:
                    return pa.ipc.open_file(mapped).read_all()
        except OSError:
            pass  # unreadable, or just removed by the writer that a dry run does not wait for
        return _SCHEMA.empty_table()

    def _save(self, group: str, table: pa.Table) -> None:
        if not (self._keep and self._folder):
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        atomic.require_space(self._folder, table.nbytes)
        temporary = atomic.temporary_path(self._folder)
        try:
            with temporary.open("wb") as file, pa.ipc.new_file(file, _SCHEMA) as writer:
                for start in range(0, len(table), _BATCH_ROWS):
                    writer.write_table(table.slice(start, _BATCH_ROWS).combine_chunks())
            entry = self._folder / f"{group}.{digest_file(temporary)}.arrow"
            temporary.replace(entry)  # no sync: the checksum catches what a power cut leaves
        finally:
            temporary.unlink(missing_ok=True)
        self._used.add(entry)


def _batches(rows: Iterator[tuple[object, ...]]) -> Iterator[pa.RecordBatch]:
    while batch := list(islice(rows, _BATCH_ROWS)):
        yield pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA)


def _in_order(table: pa.Table) -> pa.Table:
    return select(table, np.argsort(table["file"].to_numpy(), kind="stable"))
