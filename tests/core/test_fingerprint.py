import hashlib
import json
import os

import pytest

from tensorkiln.core import fingerprint
from tensorkiln.core.errors import KilnError
from tensorkiln.core.fingerprint import Digests, digest_file, digest_json, stamp


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_text("one")
    return tmp_path / "file"


def test_json_digests_ignore_the_order_of_keys_and_nothing_else():
    assert digest_json({"a": 1, "b": [2, 3]}) == digest_json({"b": [2, 3], "a": 1})
    assert len({digest_json(value) for value in (1, "1", [1], [1, 2], [2, 1], None)}) == 6


def test_a_file_larger_than_the_buffer_is_digested_whole(path):
    content = bytes(range(251)) * 20_000
    path.write_bytes(content)
    assert digest_file(path, sha256=True) == hashlib.sha256(content).hexdigest()


def test_an_absent_file_has_no_stamp(path):
    assert stamp(path.with_name("other")) is None
    assert stamp(path / "below") is None


def test_an_edit_at_once_that_keeps_size_and_mtime_is_noticed(path):
    digests, before = Digests(), path.stat()
    for text in ("two", "six", "ten"):
        old = digests.of(path)
        path.write_text(text)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert digests.of(path) != old


def test_an_unchanged_file_is_not_read_again(path, monkeypatch):
    first = Digests()
    digest = first.of(path)
    monkeypatch.setattr(fingerprint, "digest_file", None)
    assert Digests(json.loads(json.dumps(first.seen))).of(path) == digest


def test_a_file_that_changes_while_it_is_read_gets_no_digest(path, monkeypatch):
    monkeypatch.setattr(fingerprint, "digest_file", lambda *_, **__: path.write_text("two"))
    digests = Digests()
    with pytest.raises(KilnError, match="changed while"):
        digests.of(path)
    assert not digests.seen
