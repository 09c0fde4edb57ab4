"""A pipeline with no model, and ways to look at a cache and to harm it."""

import json
import time
import zlib

import pyarrow as pa
import torch
from safetensors import safe_open

from tensorkiln import Cache
from tensorkiln.store.catalogue import read_catalogue
from tensorkiln.store.folder import Folder
from tensorkiln.store.gc import collect
from tensorkiln.store.pipeline import Pipeline, Survey
from tensorkiln.store.repair import repair
from tensorkiln.store.rows import SOURCE_COLUMNS, Layout, Refusal, text_key
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.update import update

WIDTH = 4


def tensor_of(model, text):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{model} {text}".encode()))
    return torch.randn(len(text), WIDTH, generator=generator)


class ToySettings(CacheSettings):
    rows: dict[str, str]


class Toy:
    """One token a character. `measure` refuses a text that starts with ?, and `encode` with !."""

    def __init__(self, root):
        self.root, self.folder = root, Folder(root)
        self.encoded = []
        self.before_encoding = lambda: None
        self.record, self.loaded_at, self.refuse_early = {}, time.time(), True
        self.pipeline = Pipeline("toy", "rows", lambda _: {}, self._survey, self._load)

    def settings(self, rows=None, **changes):
        usual = {"model": "one", "shard_size": 2, "prune": True}
        return ToySettings(out=self.root, rows=rows or {}, **usual | changes)

    def update(self, rows, *, rebuild=False, dry_run=False, **changes):
        self.encoded.clear()
        settings = self.settings(rows, **changes)
        return update(self.pipeline, settings, rebuild=rebuild, dry_run=dry_run)

    def repair(self, **options):
        self.encoded.clear()
        return repair(self.pipeline, self.settings(), **options)

    def gc(self, grace_hours=0, **options):
        return collect(self.folder, grace_hours=grace_hours, **options)

    def assert_holds(self, rows, model="one", version=None):
        assert_cache_holds(Cache(self.root, version, verify=True), rows, model)
        if version is None:
            index = json.loads(self.folder.index.read_text())
            assert index.keys() == rows.keys()
            for id, name in index.items():
                with safe_open(self.root / name, "pt") as shard:
                    assert torch.equal(shard.get_tensor(id), tensor_of(model, rows[id]))

    def _survey(self, settings, memory):
        records = [
            {"id": id, "key": text_key(text), "source": text, "origin": "toy"}
            for id, text in settings.rows.items()
        ]
        return Survey(
            identity={"model": settings.model},
            job={"model": {"name": settings.model}},
            layout=Layout("float32", WIDTH),
            rows=pa.Table.from_pylist(records, SOURCE_COLUMNS),
            measure=lambda rows: [
                Refusal("unmeasurable") if text.startswith("?") else (len(text), None)
                for text in rows["source"].to_pylist()
            ],
            refuse_early=self.refuse_early,
        )

    def _load(self, job, settings, trial):
        self._model = job["model"]["name"]
        return self

    def prepare(self, rows):
        return [row.source for row in rows]

    def encode(self, texts, advance):
        self.before_encoding()
        self.encoded += texts
        return [
            Refusal("unreadable") if text.startswith("!") else tensor_of(self._model, text)
            for text in texts
        ]

    def check(self, row, tensor):
        return None


def assert_cache_holds(cache, rows, model="one"):
    assert list(cache) == sorted(rows)
    for id, text in rows.items():
        assert torch.equal(cache.get(id), tensor_of(model, text)), id


def place_of(root, id):
    """The shard that holds this id in the current version, and the offset of its bytes."""
    folder = Folder(root)
    rows = read_catalogue(folder, folder.record("head")["version"]).rows
    [row] = [row for row in rows.to_pylist() if row["id"] == id]
    return root / row["file"], row["offset"]


def flip_bit(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def contents(root):
    """Every file but the locks, whose text names their last holder."""
    files = (path for path in root.rglob("*") if path.is_file() and "lock" not in path.name)
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
