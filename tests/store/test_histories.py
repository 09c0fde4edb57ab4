"""Any history of edits, faults and upkeep leaves the cache equal to a plain dictionary."""

import os
import shutil
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tensorkiln import Cache
from tensorkiln.store.format.shards import read_shard
from tensorkiln.store.format.tags import add_tag
from tensorkiln.store.upkeep.verify import verify
from tensorkiln.store.write.guards import RebuildError
from tests.store.bucket import in_a_bucket
from tests.store.toy import Toy, assert_cache_holds, flip_bit, place_of, resize

IDS = st.sampled_from(["a", "b", "c d", "é", "e#0", "f", "g"])
TEXTS = st.sampled_from(["", "x", "fox", "hen", "red fox", "猫", "an owl", "a newt"])
ROWS = st.dictionaries(IDS, TEXTS, min_size=1)
LOSABLE = [".kiln/head", ".kiln/plan", ".kiln/inventory", ".kiln/index", ".kiln/work", "index"]
LOSABLE += [".kiln/scratch", ".kiln/versions", ".kiln/segments", ".kiln/tags.json"]


class StoppedError(Exception):
    pass


class History(RuleBasedStateMachine):
    storage = nullcontext

    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.stack.enter_context(type(self).storage())
        self.toy = Toy(Path(tempfile.mkdtemp()) / "cache")
        self.rows, self.model, self.past, self.tags, self.reader = {}, "one", [], {}, None
        self.stopped_model = None

    def teardown(self):
        self.stack.close()
        shutil.rmtree(self.toy.root.parent)

    def stored_texts(self):
        """From the shards' own headers."""
        shards = filter(
            None, (read_shard(self.toy.folder, name) for name in self.toy.folder.shards())
        )
        own = (shard for shard in shards if shard.spec.identity == {"model": self.model})
        return {row.source for shard in own for row in shard.rows}

    def run(self, given, *, prune=True, **options):
        wanted = given if prune else self.rows | given
        missing = sorted(set(wanted.values()) - self.stored_texts())
        forecast = self.toy.update(given, model=self.model, prune=prune, dry_run=True, **options)
        result = self.toy.update(given, model=self.model, prune=prune, **options)
        assert sorted(self.toy.encoded) == missing
        assert forecast["encoded"] == result["encoded"] == len(missing)
        assert self.toy.update(given, model=self.model, prune=prune, **options)["shards"] == 0
        self.past.append(self.rows or wanted)
        self.rows, self.stopped_model = wanted, None

    @initialize(rows=ROWS)
    def start(self, rows):
        self.run(rows)

    @rule(rows=ROWS, shard_size=st.sampled_from([2, 9]))
    def add_or_edit(self, rows, shard_size):
        self.run(rows, prune=False, shard_size=shard_size)

    @rule(ids=st.sets(IDS))
    def remove(self, ids):
        self.run({id: text for id, text in self.rows.items() if id not in ids} or self.rows)

    @rule(data=st.data())
    def revert(self, data):
        self.run(data.draw(st.sampled_from(self.past)))

    @rule()
    def rebuild(self):
        self.model = "two" if self.model == "one" else "one"
        if self.stopped_model != self.model:
            with pytest.raises(RebuildError):
                self.toy.update(self.rows, model=self.model)
        self.run(self.rows, rebuild=True)

    @rule(rows=ROWS, model=st.sampled_from(["one", "two"]), units=st.integers(0, 2))
    def stop_a_run(self, rows, model, units):
        left = iter(range(units))

        def encode_or_stop():
            if next(left, None) is None:
                raise StoppedError

        with (
            patch.object(self.toy, "before_encoding", encode_or_stop),
            patch("tensorkiln.store.update.publish", side_effect=StoppedError),
        ):
            try:
                self.toy.update(rows, model=model, rebuild=True)
            except StoppedError:
                self.stopped_model = model

    @precondition(lambda self: any(self.rows.values()))
    @rule(
        data=st.data(), how=st.sampled_from(["bit", "header", "cut", "delete"]), run=st.booleans()
    )
    def damage(self, data, how, run):
        self.reader = None
        id = data.draw(st.sampled_from([id for id, text in self.rows.items() if text]))
        path, offset = place_of(self.toy.root, id)
        held = {row.source for row in read_shard(self.toy.folder, path.name).rows}
        if how == "delete":
            path.unlink()
        elif how == "cut":
            resize(path, offset + 1)
        else:
            flip_bit(path, offset if how == "bit" else 20)
        found = verify(self.toy.folder, mark=True)
        assert list(found.damaged) == [path.name]
        assert (id in found.lost_ids) == (how != "header")
        # Another encoder record gives the new shard another name.
        self.toy.record = {"run": data.draw(st.integers(0, 1))}
        if run:
            self.toy.update(self.rows, model=self.model)
            self.stopped_model = None
            self.toy.assert_holds(self.rows, self.model)
        else:
            self.toy.repair()
        assert set(self.toy.encoded) <= {"bit": {self.rows[id]}, "header": set()}.get(how, held)
        self.toy.repair()
        assert all(check.passed for check in verify(self.toy.folder, mark=False).checks()[:-1])
        self.toy.gc()  # or `stored_texts` would count what is damaged

    @precondition(lambda self: not self.stopped_model)
    @rule(names=st.sets(st.sampled_from(LOSABLE), min_size=1), flip=st.booleans())
    def lose_files(self, names, flip):
        self.reader = None
        for file in (file for name in sorted(names) for file in self.toy.files(name)):
            if flip and file.read_bytes():
                flip_bit(file, len(file.read_bytes()) // 2)
            else:
                file.unlink()
        self.run(self.rows)
        assert not self.toy.encoded
        self.toy.repair()  # of the tagged versions

    @rule(grace_hours=st.sampled_from([0, 1]))
    def gc(self, grace_hours):
        self.toy.encoded.clear()
        self.toy.gc(grace_hours)
        assert not self.toy.encoded

    @rule()
    def tag(self):
        name = f"tag{len(self.tags)}"
        add_tag(self.toy.folder, name, Cache(self.toy.root).version)
        self.tags[name] = self.rows, self.model

    @rule()
    def open_a_reader(self):
        self.reader = Cache(self.toy.root, verify=True), self.rows, self.model

    @invariant()
    def every_view_is_right(self):
        self.toy.assert_holds(self.rows, self.model)
        for name, (rows, model) in self.tags.items():
            self.toy.assert_holds(rows, model, version=name)
        if self.reader:
            assert_cache_holds(*self.reader)


class BucketHistory(History):
    storage = in_a_bucket

    def teardown(self):
        assert not self.toy.root.exists()
        super().teardown()

    @rule()
    def open_a_reader(self):
        """Only gc's grace period protects a reader there, and these histories do without one."""


TestHistory, TestBucketHistory = History.TestCase, BucketHistory.TestCase
TestHistory.settings = TestBucketHistory.settings = settings(
    max_examples=int(os.environ.get("HISTORIES", 25)),
    stateful_step_count=20,
)
