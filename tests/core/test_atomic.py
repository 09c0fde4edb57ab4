import errno
import os
import stat

import pytest

from tensorkiln.core.errors import KilnError
from tensorkiln.core.files import atomic


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    final = tmp_path / "file"
    final.write_text("old")
    with atomic.replacing(final) as temporary:
        temporary.write_text("new")
        assert final.read_text() == "old"
    assert final.read_text() == "new"
    assert list(tmp_path.iterdir()) == [final]


def test_a_failed_write_names_the_final_file_and_leaves_nothing(tmp_path):
    def write():
        with atomic.replacing(tmp_path / "file") as temporary:
            temporary.write_text("half")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=f"{tmp_path}/file"):
        write()
    assert not list(tmp_path.iterdir())


def test_the_bytes_are_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    final, synced = tmp_path / "file", []
    monkeypatch.setattr(atomic, "sync", lambda path: synced.append((path.is_dir(), final.exists())))
    atomic.write_json(final, {})
    assert synced == [(False, False), (True, True)]


def test_only_temporaries_are_swept_and_no_link_is_followed(tmp_path):
    kept = tmp_path / "kept"
    kept.mkdir()
    (kept / "file").touch()
    atomic.temporary_path(tmp_path).touch()
    atomic.temporary_path(tmp_path).symlink_to(kept)
    (atomic.temporary_path(tmp_path) / "deep").mkdir(parents=True)
    atomic.remove_temporaries(tmp_path)
    assert sorted(tmp_path.rglob("*")) == [kept, kept / "file"]


def test_a_private_file_is_given_the_mode_of_the_umask(tmp_path):
    path = tmp_path / "file"
    path.touch(0o600)
    before = os.umask(0o002)
    try:
        atomic.follow_umask(path)
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == 0o664


def test_space_is_checked_for_a_folder_that_is_not_there_yet(tmp_path):
    atomic.require_space(tmp_path / "a/b", 1)
    with pytest.raises(KilnError, match=r"needs 1,000,000\.0 TB"):
        atomic.require_space(tmp_path / "a/b", 10**18)
    assert not list(tmp_path.iterdir())
