"""Several writers, and dead ones, with nothing but the bucket between them."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from unittest.mock import Mock

import pytest

from tensorkiln import Cache
from tensorkiln.storage import leases, presence
from tensorkiln.storage.interface import LeaseLostError
from tests.platform.processes import wait_for
from tests.store.test_update import assert_holds
from tests.tiny import write_prompts

ROWS = {f"r{n}": f"row {n}" for n in range(6)}


def started(work):
    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    return process


def test_two_writers_at_once_both_end_well(toy):
    halves = [{f"{side}{n}": f"{side} {n}" for n in range(5)} for side in "ab"]
    writers = [started(lambda rows=rows: toy.update(rows, prune=False)) for rows in halves]
    for writer in writers:
        writer.join(300)
    assert [writer.exitcode for writer in writers] == [0, 0]
    toy.assert_holds(halves[0] | halves[1])


def test_a_lease_waits_for_a_holder_that_is_alive(toy, monkeypatch):
    with ExitStack() as held:
        held.enter_context(toy.folder.storage.lease("a"))
        clock = Mock(**{"sleep.side_effect": lambda _: held.close()})
        monkeypatch.setattr(leases, "time", clock)
        with toy.folder.storage.lease("a"):
            assert clock.sleep.call_count == 1


def test_a_writer_that_was_taken_for_dead_changes_nothing(toy, put, monkeypatch):
    storage = toy.folder.storage
    with storage.lease("lock"):
        storage.write("a", [b"old"])
        [token] = storage.list(".kiln/writers/")
        put(f"cache/.kiln/writers/{token}", b"")
        monkeypatch.setattr(presence, "SILENCE_SECONDS", -1)  # as after a stall
        for change in (
            partial(storage.write, "a", [b"new"]),
            partial(storage.swap, "a", b"old", b"new"),
            partial(storage.delete, ["a"]),
        ):
            with pytest.raises(LeaseLostError):
                change()
    assert toy.folder.read("a") == b"old"


def halted(toy, number, machine=None):
    """A writer that gets this signal in the middle of its work."""

    def write():
        tempfile.tempdir = machine and str(machine)  # where its sign of life on a machine lies
        toy.before_encoding = lambda: len(toy.encoded) == 4 and os.kill(os.getpid(), number)
        toy.update(ROWS)

    writer = started(write)
    os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    return writer


def test_after_a_kill_on_this_machine_the_next_run_does_not_wait(toy, monkeypatch):
    monkeypatch.setattr(presence, "SILENCE_SECONDS", 3600)
    halted(toy, signal.SIGKILL)
    toy.update(ROWS)
    assert len(toy.encoded) < len(ROWS)
    toy.assert_holds(ROWS)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_a_silent_writer_on_another_machine_is_taken_over(toy, monkeypatch, tmp_path, number):
    monkeypatch.setattr(presence, "SILENCE_SECONDS", 1.0)
    writer = halted(toy, number, tmp_path)
    try:
        toy.update({"other": "another's"})
        toy.gc()
        toy.assert_holds({"other": "another's"})
        if number == signal.SIGSTOP:  # it must see that gc has taken its shards
            wait_for(
                lambda: os.kill(writer.pid, signal.SIGCONT) or not writer.is_alive(), "its end"
            )
            assert writer.exitcode == 0
            toy.assert_holds(ROWS)
    finally:
        writer.kill()


def test_ranks_with_no_shared_disk_build_one_cache(bucket, put, tiny_model, tmp_path):
    prompts = {f"p{n}": f"a fox, {n} times" for n in range(60)}
    source = put("prompts.jsonl", write_prompts(tmp_path / "p.jsonl", prompts).read_bytes())
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    apart = 'mkdir "$RANK" && cd "$RANK" && TMPDIR="$PWD" XDG_CACHE_HOME="$PWD" exec "$@"'
    command += ["sh", "-c", apart, "sh", sys.executable, "-m", "tensorkiln", "embed", "--json"]
    command += ["--model", tiny_model(), "--prompts", source, "--out", f"{bucket}/cache"]
    command += ["--shard-size=2", "--compute-dtype=float32"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["encoded"] == 61
    assert_holds(Cache(f"{bucket}/cache"), tiny_model(), prompts)
