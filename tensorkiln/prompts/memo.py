"""Parse results kept between runs, so that an unchanged file is not parsed again.

An entry is an Arrow file named `<group>.<checksum>.arrow`. A large file is a group of its own and
all small files share one. Each row carries the key of its file's path, stamp and options, so a
stale row, like an entry of another format, simply matches nothing.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path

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
from tensorkiln.core.progress import Advance, progress
from tensorkiln.core.sources import SourceFile
from tensorkiln.prompts.parse import Kind, parse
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
        keys: list[bytes] = []
        groups: dict[str, list[int]] = {}
        for index, file in enumerate(files):
            now = stamp(file.path) or "0"
            keys.append(self._key(file, now, override))
            small = int(now.partition(":")[0]) < SMALL_FILE_BYTES
            groups.setdefault("" if small else os.path.abspath(file.path), []).append(index)

        pieces = []
        for name, members in groups.items():
            group = digest_json([FORMAT, override, name])
            table = self._updated(
                group, [files[i] for i in members], [keys[i] for i in members], override
            )
            indices = np.array(members, np.int32)[table["file"].to_numpy()]
            table = table.drop_columns(["key", "file"]).append_column("file", pa.array(indices))
            # Large files come between the small ones: cut there, which copies nothing.
            gaps = np.flatnonzero(np.diff(indices) > 1) + 1
            pieces += [(indices[a], table[a:b]) for a, b in pairwise([0, *gaps, len(table)])]
        return pa.concat_tables(piece for _, piece in sorted(pieces, key=lambda pair: pair[0]))

    def remove_unused(self) -> None:
        if self._keep and self._folder:
            atomic.remove_temporaries(self._folder)
            for entry in set(self._folder.glob("*.arrow")) - self._used:
                atomic.remove(entry)

    def _key(self, file: SourceFile, its_stamp: str, override: bool) -> bytes:
        caption = file.relative if is_caption(file) else ""
        key = f"{self._options}\0{override}\0{os.path.abspath(file.path)}\0{caption}\0{its_stamp}"
        return xxhash.xxh3_128_digest(os.fsencode(key))

    def _updated(
        self, group: str, files: list[SourceFile], keys: list[bytes], override: bool
    ) -> pa.Table:
        stored = self._load(group)
        # A file that failed is read again: how far it was read depended on --max-skipped.
        failed = stored["key"].filter(pc.equal(stored["kind"], Kind.BAD_FILE))
        table = _numbered(stored, keys)
        usable = pc.and_not(
            pc.is_valid(table["file"]), pc.is_in(table["key"], failed.combine_chunks())
        )
        if not pc.all(usable, min_count=0).as_py():
            table = table.filter(usable)
        missing = np.setdiff1d(np.arange(len(files)), table["file"].to_numpy()).tolist()
        if not missing and len(table) == len(stored):
            self._used.add(self._entries[group])
            return _in_order(table)

        with progress("Reading prompt files", len(missing), "files") as advance:
            rows = self._parse(files, keys, missing, override, advance)
            batches = list(_batches(rows))
        fresh = pa.Table.from_batches(batches, _SCHEMA)
        table = _in_order(pa.concat_tables([table, _numbered(fresh, keys)]))
        self._save(group, table.drop_columns("file"))
        return table

    def _parse(
        self,
        files: list[SourceFile],
        keys: list[bytes],
        indices: list[int],
        override: bool,
        advance: Advance,
    ) -> Iterator[tuple[object, ...]]:
        for index in indices:
            file = files[index]
            before = stamp_before_reading(file.path)
            key = keys[index] = self._key(file, before, override)
            for finding in parse(file, self._settings, override=override):
                yield key, *finding
            require_unchanged(file.path, before)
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
                writer.write_table(table, _BATCH_ROWS)
            entry = self._folder / f"{group}.{digest_file(temporary)}.arrow"
            temporary.replace(entry)  # no sync: the checksum catches what a power cut leaves
        finally:
            temporary.unlink(missing_ok=True)
        self._used.add(entry)


def _batches(rows: Iterator[tuple[object, ...]]) -> Iterator[pa.RecordBatch]:
    while batch := list(islice(rows, _BATCH_ROWS)):
        yield pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA)


def _numbered(table: pa.Table, keys: list[bytes]) -> pa.Table:
    return table.append_column("file", pc.index_in(table["key"], pa.array(keys, pa.binary(16))))


def _in_order(table: pa.Table) -> pa.Table:
    files = table["file"].to_numpy()
    return table.take(np.argsort(files, kind="stable")) if (np.diff(files) < 0).any() else table
