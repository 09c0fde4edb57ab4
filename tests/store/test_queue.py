"""Shards on a stand-in GPU, whose results are there only once their event has been waited for."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tensorkiln.compute.queued import when_ready
from tensorkiln.core.checks import Check
from tensorkiln.store.write import build, claims
from tensorkiln.store.write.plan import read_plan, receipts

GPU = torch.device("cuda", 0)
SHARD_SECONDS, CHECK_SECONDS, SHARDS = 10, 1, 20
ROWS = {f"{number:02}": f"text {number:02}" for number in range(SHARDS)}


@pytest.fixture
def gpu(local_toy, monkeypatch):
    """Its clock moves only by the work done. The writer's wait ends once more work is queued."""
    gpu = SimpleNamespace(now=1.0, queued=0, waiters={}, in_flight=[], written=0)
    begun, written = ([threading.Event() for _ in range(SHARDS)] for _ in range(2))
    encode, write = local_toy.encode, build.Builder.write

    class Event:
        def __init__(self, blocking):
            self.shard = gpu.queued

        def record(self):
            gpu.queued += 1
            begun[self.shard].set()

        def synchronize(self):
            in_main = gpu.waiters[self.shard] = threading.current_thread() is main
            if not in_main and self.shard < SHARDS - 1:
                assert begun[self.shard + 1].wait(60), "the next shard was not queued"
            if self.shard:
                assert written[self.shard - 1].wait(60)
            gpu.now += SHARD_SECONDS

    def queue(texts, advance):
        gpu.in_flight.append(gpu.queued + 1 - gpu.written)
        return when_ready(GPU, lambda: encode(texts, advance))

    def check(row, tensor):
        gpu.now += CHECK_SECONDS
        return Check("agrees", True, "", figure=0.0, limit=1.0)

    def write_and_count(builder, shard):
        receipt = write(builder, shard)
        gpu.written += 1
        written[gpu.written - 1].set()
        return receipt

    main = threading.current_thread()
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(build, "time", SimpleNamespace(monotonic=lambda: gpu.now, time=lambda: 1.0))
    monkeypatch.setattr(build.Builder, "write", write_and_count)
    local_toy.encode, local_toy.check = queue, check
    return gpu


def test_the_next_shard_is_queued_before_the_last_is_awaited(local_toy, gpu):
    local_toy.update(ROWS, shard_size=1)
    local_toy.assert_holds(ROWS)
    done = list(receipts(local_toy.folder, read_plan(local_toy.folder)))
    assert [gpu.waiters[one.unit] for one in done] == [one.checked for one in done]
    assert max(gpu.in_flight) == 2
    assert [one.seconds for one in done] == [SHARD_SECONDS] * SHARDS
    share = sum(one.checked for one in done) * CHECK_SECONDS / (SHARDS * SHARD_SECONDS)
    assert 0.02 <= share <= 0.035


def test_results_are_made_once_and_after_the_wait(monkeypatch):
    calls = Mock(**{"finish.return_value": ["a", "b"]})
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: calls)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    results = when_ready(GPU, calls.finish)
    assert [call[0] for call in calls.mock_calls] == ["record"]
    assert (list(results), len(results), results[1]) == (["a", "b"], 2, "b")
    assert [call[0] for call in calls.mock_calls] == ["record", "synchronize", "finish"]


def test_a_cpu_finishes_at_once():
    assert when_ready(torch.device("cpu"), lambda: [1]) == [1]


def test_what_was_prepared_for_a_unit_that_another_rank_took_is_closed(local_toy, monkeypatch):
    prepared, claimed = [], claims._claims

    class Texts(list):
        closed = False

        def close(self):
            self.closed = True

    def prepare(rows):
        prepared.append(Texts(row.source for row in rows))
        return prepared[-1]

    def second_unit_last(folder, plan, queue, *others):
        for number, claim in enumerate(claimed(folder, plan, queue, *others)):
            yield claim
            if number == 0:
                queue.rotate(-1)

    monkeypatch.setattr(claims, "_claims", second_unit_last)
    local_toy.prepare = prepare
    rows = {"a": "x", "b": "yy", "c": "zzz"}
    local_toy.update(rows, shard_size=1)
    local_toy.assert_holds(rows)
    assert [texts for texts in prepared if texts.closed] == [["yy"]]
