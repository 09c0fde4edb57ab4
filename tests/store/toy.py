"""A pipeline with no model, and ways to look at a cache and to harm it."""

import json
import time
import zlib
from dataclasses import dataclass

import torch
from safetensors.torch import load

from tensorkiln import Cache
from tensorkiln.store.format.folder import Folder, copy_of
from tensorkiln.store.format.rows import Row, TensorType, text_key
from tensorkiln.store.format.versions import manifest_file, open_version
from tensorkiln.store.pipeline import AllRows, BadInput, Inputs, Measure, Pipeline
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.update import update
from tensorkiln.store.upkeep.gc import collect
from tensorkiln.store.upkeep.repair import repair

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
        self.unread = []
        self.pipeline = Pipeline(
            "toy", "rows", "toys", "toy", ToySettings, lambda _: {}, self._inspect, self._load
        )

    def file(self, name):
        return File(self.folder, name)

    def files(self, start):
        return [self.file(name) for name in contents(self.root) if name.startswith(start)]

    def manifest(self, version=None):
        """Its file and its copy."""
        name = manifest_file(version or self.folder.current())
        return self.file(name), self.file(copy_of(name))

    def segment(self, version=None):
        """The same of the oldest segment of its rows."""
        catalogue = open_version(self.folder, version or self.folder.current())
        name = catalogue.table.layers[-1][0].summary.name
        return self.file(name), self.file(copy_of(name))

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

    def gc(self, grace_hours=0, *, dry_run=False):
        return collect(Folder(self.root, dry_run), grace_hours=grace_hours)

    def assert_holds(self, rows, model="one", version=None):
        assert_cache_holds(Cache(self.root, version, verify=True), rows, model)
        if version is None:
            index = json.loads(self.folder.read("index.json"))
            assert index.keys() == rows.keys()
            for id, name in index.items():
                assert torch.equal(load(self.folder.read(name))[id], tensor_of(model, rows[id]))

    def _inspect(self, settings, earlier, digests):
        rows = [Row(id, text_key(text), text, origin="toy") for id, text in settings.rows.items()]
        return Inputs(
            identity={"model": settings.model},
            setup={"model": {"name": settings.model}},
            tensors=[TensorType("states", "float32", ["length", WIDTH])],
            sources=AllRows(rows, unread=self.unread),
            measure=lambda new: [
                BadInput("unmeasurable") if row.source[:1] == "?" else Measure(len(row.source))
                for row in new
            ],
            refuse_early=self.refuse_early,
        )

    def _load(self, setup, settings, trial):
        self._model = setup["model"]["name"]
        return self

    def prepare(self, rows):
        return [row.source for row in rows]

    def encode(self, texts, advance):
        self.before_encoding()
        self.encoded += texts
        return [
            BadInput("unreadable") if text.startswith("!") else tensor_of(self._model, text)
            for text in texts
        ]

    def check(self, row, tensor):
        return None


def assert_cache_holds(cache, rows, model="one"):
    assert list(cache) == sorted(rows)
    for id, text in rows.items():
        assert torch.equal(cache.get(id), tensor_of(model, text)), id


@dataclass(frozen=True)
class File:
    """A cache's file, wherever it is stored."""

    folder: Folder
    name: str

    def exists(self):
        return self.folder.exists(self.name)

    def read_bytes(self):
        return self.folder.read(self.name)

    def write_bytes(self, data):
        """In place where that is possible, as damage would be, so that open readers see it."""
        path = self.folder.root / self.name
        if not self.folder.storage.remote and path.exists():
            path.write_bytes(data)
        else:
            self.folder.storage.write(self.name, [data])

    def unlink(self):
        self.folder.delete([self.name])


def place_of(root, id):
    """The shard that holds this id in the current version, and the offset of its bytes."""
    folder = Folder(root)
    row = open_version(folder, folder.current()).get(id)
    return File(folder, row.file), row.places[0][0]


def flip_bit(file, offset, bit=0):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1 << bit
    file.write_bytes(data)


def flip_word(file, word):
    flip_bit(file, file.read_bytes().index(word))


def resize(file, size):
    file.write_bytes(file.read_bytes()[:size].ljust(size))


def contents(root, inside=""):
    """Every file but the locks, whose text names their last holder."""
    folder, found = Folder(root), {}
    for name, stat in folder.storage.list(inside).items():
        if name.endswith("/"):
            found |= contents(root, inside + name)
        elif "lock" not in name:
            found[inside + name] = folder.read(inside + name), stat.written_ns
    return found
