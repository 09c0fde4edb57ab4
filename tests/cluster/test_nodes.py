"""The commands under two real torchrun agents, which stand for two nodes."""

import json
import os
import signal
import socket
from contextlib import ExitStack, nullcontext

import pytest
from torch.distributed import TCPStore

from tensorkiln import Cache
from tensorkiln.core.files.locks import opened_lock, try_lock
from tensorkiln.store import update
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.write import claims
from tensorkiln.store.write.build import Builder
from tensorkiln.store.write.plan import read_plan
from tensorkiln.store.write.planner import plan_cache
from tensorkiln.store.write.publish import is_published
from tensorkiln.text.pipeline import PROMPTS as PIPELINE
from tensorkiln.text.settings import EmbedSettings
from tests.cluster.claims import claimed, shard_stamps, while_alive
from tests.platform.processes import started, wait_for
from tests.tiny import PROMPTS, assert_holds, write_prompts
from tests.vision.helpers import CLIPS, EXPECTED, IMAGES, MEDIA_FILES, MODEL


@pytest.fixture
def node(tmp_path):
    """Starts one more node. The rendezvous is served from here, so that any of them can be lost."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test"]
    rendezvous += ["--local-addr=127.0.0.1", "--rdzv-conf=is_host=0,last_call_timeout=1"]

    def start(name, *arguments):
        command = ["torch.distributed.run", *rendezvous, *arguments, "--json"]
        variables = {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return nodes.enter_context(started(command, tmp_path / f"{name}.log", **variables))

    with ExitStack() as nodes:
        yield start
    del store


def ranks_of(family):
    return family.members("LOCAL_RANK=0")


def results(*families):
    lines = (line for family in families for line in family.output.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def test_two_nodes_plan_once_and_report_once(node, tmp_path):
    command = ["--nnodes=2", "-m", "tensorkiln", "embed-media", "--model", MODEL]
    command += ["--media", MEDIA_FILES, "--out", tmp_path / "cache", "--shard-size", 1]
    command += ["--store-dtype=float32", "--compute-dtype=float32", "--video-min-pixels=4096"]
    one, two = node("one", *command), node("two", *command)
    assert (one.process.wait(400), two.process.wait(400)) == (0, 0), one.output + two.output
    [result] = results(one, two)
    assert [result[name] for name in ("added", "encoded", "shards")] == [5, 5, 5]
    cache = Cache(tmp_path / "cache")
    for name in IMAGES + CLIPS:
        assert (cache.get(name) - EXPECTED[f"{name}/embeds"]).abs().max() < 1e-5


def test_nodes_join_restart_and_are_lost(node, tiny_model, tmp_path):
    cache, prompts = tmp_path / "cache", write_prompts(tmp_path / "prompts.jsonl", PROMPTS)
    settings = {"model": str(tiny_model()), "prompts": str(prompts), "out": cache, "shard_size": 2}
    plan_cache(PIPELINE, EmbedSettings(**settings))
    command = ["--nnodes=1:2", "--max-restarts=1", "-m", "tensorkiln", "embed", "--fast-path=plain"]
    command += ["--compute-dtype=float32", *(f"--{name}={one}" for name, one in settings.items())]
    with claimed(cache) as claims:
        one = node("one", *command)
        claims.let_build(0, one)
        kept = shard_stamps(cache)

        two = node("two", *command)
        [first] = while_alive(two, lambda: two.members("WORLD_SIZE=2"))
        os.kill(first, signal.SIGKILL)
        while_alive(two, lambda: set(ranks_of(two)) - {first})
        while_alive(one, lambda: ranks_of(one))

        # Rank 0 gets a unit, and is lost with its node before it has built it.
        lost, left = (one, two) if one.members("RANK=0") else (two, one)
        [survivor] = ranks_of(left)
        with opened_lock(cache / ".kiln/lock.gate") as gate:
            wait_for(lambda: try_lock(gate), "the gate, which a stopped rank must not keep")
            os.kill(survivor, signal.SIGSTOP)
        claims.release(1)
        while_alive(lost, lambda: claims.is_claimed(1))
        lost.process.kill()
        wait_for(lambda: not lost.members(), "its rank to go")
        os.kill(survivor, signal.SIGCONT)
    while_alive(left, lambda: not ranks_of(left))
    assert is_published(claims.folder, claims.plan), left.output
    assert kept < shard_stamps(cache)
    assert_holds(Cache(cache), tiny_model(), PROMPTS)


@pytest.fixture
def rank_0(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "test", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)


def test_rank_0_counts_what_others_built_before_it_looked(rank_0, embed, monkeypatch):
    begin = update._begin

    def begin_and_build(pipeline, settings, rebuild):
        begin(pipeline, settings, rebuild)
        claims.build_units(pipeline, settings, read_plan(Folder(settings.out)), [1, 3])

    monkeypatch.setattr(update, "_begin", begin_and_build)
    result = embed(PROMPTS, "--shard-size", 2).json
    assert (result["encoded"], result["shards"]) == (7, 4)


def test_rank_0_shows_the_progress_of_all_ranks(rank_0, embed, monkeypatch):
    steps, shown_before, encode = [], {}, Builder.encode

    def encode_beside_rank_1(builder, shard, advance):
        shown_before[shard.unit] = sum(steps)
        encode(builder, shard, advance)
        if shard.unit == 0:
            other = builder.gather(1)
            encode(builder, other, lambda _: None)
            builder.write(other)

    monkeypatch.setattr(claims, "progress", lambda *_: nullcontext(steps.append))
    monkeypatch.setattr(Builder, "encode", encode_beside_rank_1)
    embed(PROMPTS, "--shard-size", 2)
    assert (shown_before[2], sum(steps)) == (4, 7)
