import errno
import fcntl
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.locks import holding, holding_as_team, opened_lock, try_lock
from tests.platform.processes import wait_for

HOLD = """
import pathlib, sys
from tensorkiln.core.files.locks import holding
with holding(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def is_free(path):
    with opened_lock(path) as descriptor:
        return try_lock(descriptor)


def enter(path, team=None):
    with holding_as_team(path, team, lambda: None):
        pass


def test_a_waiter_names_the_holder_and_goes_on_when_it_is_killed(tmp_path, caplog):
    command = [sys.executable, "-c", HOLD, tmp_path / "lock"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ThreadPoolExecutor(1) as pool, subprocess.Popen(command, **pipes) as holder:
        holder.stdout.readline()
        waiter = pool.submit(enter, tmp_path / "lock")
        wait_for(lambda: f"held by process {holder.pid} on" in caplog.text)
        assert not waiter.done()
        holder.kill()
        waiter.result(60)
    assert len(caplog.records) == 1


def test_a_team_shares_the_lock_until_its_last_member_leaves(tmp_path, caplog):
    path, firsts = tmp_path / "lock", []
    one, two = (holding_as_team(path, "ours", lambda: firsts.append(1)) for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        one.__enter__()
        with two:
            one.__exit__(None, None, None)
            stranger = pool.submit(enter, path, "theirs")
            wait_for(lambda: "Waiting for" in caplog.text)
            assert not stranger.done()
        stranger.result(60)
    assert firsts == [1]


def test_no_member_enters_while_the_first_prepares(tmp_path):
    events = []

    def first():
        events.append("preparing")
        time.sleep(0.3)
        events.append("ready")

    def member():
        with holding_as_team(tmp_path / "lock", "ours", first):
            events.append("in")
            wait_for(lambda: events.count("in") == 3)

    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(member) for _ in range(3)]:
            future.result()
    assert events == ["preparing", "ready", "in", "in", "in"]


def test_holders_never_overlap(tmp_path):
    inside = []

    def hold(_):
        with holding(tmp_path / "lock"):
            inside.append(1)
            time.sleep(0.005)
            alone = len(inside) == 1
            inside.pop()
        return alone

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(hold, range(24)))


def test_an_error_while_preparing_frees_the_lock(tmp_path):
    with pytest.raises(ZeroDivisionError), holding_as_team(tmp_path / "lock", "a", lambda: 1 / 0):
        pass
    assert is_free(tmp_path / "lock")
    assert is_free(tmp_path / "lock.gate")


def test_a_file_system_without_locks_is_explained(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(KilnError, match="flock support"):
        enter(tmp_path / "lock")
