"""`embed --backend sglang`, over a stand-in engine in a real child process."""

import os
import shutil
import signal
import sys
import venv
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tensorkiln import Cache
from tensorkiln.text.sglang.encoder import SglangEncoder
from tests.platform.processes import started, wait_for
from tests.tiny import PROMPTS, assert_holds, error, reference, write_prompts


def shards(tmp_path):
    return list((tmp_path / "cache").glob("*.safetensors"))


def test_the_engine_builds_the_cache_that_transformers_would(
    embed, stand_in, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("SGLANG_HOST_IP", "the machine's own")
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    flags = ["--system", "Describe it.", "--max-length", 120, "--shard-size", 4]
    result = embed(PROMPTS, *stand_in.flags, *flags, "--tp-size", 2, "--token-budget", 150).json
    recipe = {"system": "Describe it.", "max_length": 120}
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS, **recipe)
    record = result["encoder"]
    assert (record["backend"], record["sglang"], record["tp_size"]) == ("sglang", "0+stand-in", 2)
    assert record["error"] < record["limit"] < record["control_error"]

    [start] = stand_in.starts
    assert start["arguments"]["tp_size"] == 2
    assert max(map(sum, start["requests"])) <= 150
    assert max(map(len, start["requests"])) > 1
    variables = start["environment"]
    addresses = [variables[name] for name in ("SGLANG_HOST_IP", "HOST_IP", "MASTER_ADDR")]
    assert {start["arguments"]["host"], *addresses} == {"127.0.0.1"}
    assert variables["GLOO_SOCKET_IFNAME"] == variables["NCCL_SOCKET_IFNAME"] == "lo"
    assert variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"].startswith("file:///")
    assert "TORCHELASTIC_USE_AGENT_STORE" not in variables

    # The back end is no part of the key.
    assert embed(None, *flags).json["encoded"] == 0
    more = PROMPTS | {"bee": "a bee"}
    result = embed(more, *flags).json
    assert (result["encoded"], result["encoder"]["backend"]) == (1, "transformers")
    assert embed(None, *stand_in.flags, *flags).json["encoded"] == 0
    assert len(stand_in.starts) == 1
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), more, **recipe)


def test_a_template_and_dropped_tokens(embed, stand_in, tiny_model, tmp_path):
    embed(PROMPTS, *stand_in.flags, "--template", "Draw {}.", "--drop-tokens", 5)
    [expected] = reference(tiny_model(), ["Draw a red fox."], chat=False)
    assert error(Cache(tmp_path / "cache").get("fox"), expected[5:]) < 0.005


def test_prompts_of_no_token_and_of_one(embed, stand_in, tiny_model, tmp_path):
    record = embed({"x": "x"}, *stand_in.flags, "--template", "none").json["encoder"]
    assert record["control_error"] > record["limit"]
    cache = Cache(tmp_path / "cache")
    assert cache.get("").shape == (0, 32)
    assert_holds(cache, tiny_model(), {"x": "x"}, chat=False)


@pytest.mark.parametrize(
    ("fault", "after", "message"),
    [
        ("cached prefix", 0, ": 1 rows for"),
        ("cached prefix", 1, "'fox': 1 rows for"),
        ("last chunk", 1, "'long': 16 rows for"),
        ("no rows", 1, "'fox': 0 rows for"),
        ("lost prompt", 1, "answered 6 of 7 prompts"),
        ("narrow", 1, "not 32 wide"),
        ("wrong context", 0, "SGLang failed its trial"),
        ("wrong context", 1, "against the plain forward pass. Use --backend transformers."),
        ("raises", 1, "longer than the model's context length"),
        ("no start", 0, "Scheduler hit an exception: no kernels"),
    ],
)
def test_a_faulty_engine_stores_nothing(embed, stand_in, tmp_path, fault, after, message):
    stand_in.fail(fault, after)
    assert message in embed(PROMPTS, *stand_in.flags, status=1).json["error"]
    assert not shards(tmp_path)
    if not after:
        wait_for(lambda: not stand_in.running, "the engine to go")


def test_weights_overwritten_under_the_engine_store_nothing(
    embed, stand_in, tiny_model, tmp_path, monkeypatch
):
    model, honest = shutil.copytree(tiny_model(), tmp_path / "model"), SglangEncoder.encode

    def overwrite_then_encode(*arguments):
        shutil.copy(tiny_model(seed=1) / "model.safetensors", model)
        return honest(*arguments)

    monkeypatch.setattr(SglangEncoder, "encode", overwrite_then_encode)
    assert "changed after" in embed(PROMPTS, *stand_in.flags, model=model, status=1).err
    assert not shards(tmp_path)


def test_a_dead_engine_costs_only_its_shard(embed, stand_in, tiny_model, tmp_path):
    stand_in.fail("dies", after=2)
    outcome = embed(PROMPTS, *stand_in.flags, "--shard-size", 4, status=1)
    assert "SGLang failed while encoding" in outcome.err
    assert len(shards(tmp_path)) == 1
    wait_for(lambda: not stand_in.running, "the engine's own children to go")
    stand_in.fail("")
    assert embed(None, *stand_in.flags, "--shard-size", 4).json["shards"] == 1
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS)


@pytest.mark.parametrize(
    ("pattern", "value", "message"),
    [("o_proj", 0.0, "catches_wrong_control"), ("model.norm", float("nan"), "NaN or infinity")],
)
def test_a_model_that_can_prove_nothing(
    embed, stand_in, tiny_model, tmp_path, pattern, value, message
):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights = {key: one * value if pattern in key else one for key, one in weights.items()}
    save_file(weights, model / "model.safetensors")
    assert message in embed(PROMPTS, *stand_in.flags, model=model, status=1).err
    assert not shards(tmp_path)


@pytest.mark.parametrize(
    ("flags", "family", "message"),
    [
        (["--recipe", "z-image"], "llama", "the recipe z-image with --layer"),
        (["--padding", "masked", "--max-length", 64], "llama", "--padding masked"),
        (["--output", "pooled"], "bert", "--output pooled"),
        ([], "bert", "(BertForMaskedLM)"),
        ([], "t5", "(T5ForConditionalGeneration)"),
        (["--tp-size", 3], "llama", "does not divide the 4 attention heads"),
    ],
)
def test_refusals_come_while_planning(embed, stand_in, tiny_model, flags, family, message):
    flags = [*stand_in.flags, *flags, "--dry-run"]
    assert message in embed(PROMPTS, *flags, model=tiny_model(family), status=2).err


def test_a_plan_made_for_transformers_is_refused_too(embed, stand_in, tiny_model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tensorkiln.store.update.build_units", lambda *_: signal.raise_signal(2))
        embed(PROMPTS, "--layer", 1, status=130)
    assert "--layer" in embed(None, *stand_in.flags, "--layer", 1, status=2).err
    assert not stand_in.starts


def test_absence_is_a_clear_message(embed, tmp_path, monkeypatch):
    venv.create(tmp_path / "bare", symlinks=True)
    monkeypatch.chdir(tmp_path)
    flags = ["--backend", "sglang", "--sglang-python"]
    outcome = embed(PROMPTS, *flags, "bare/bin/python", status=2)
    assert f"{tmp_path}/bare/bin/python has no sglang" in outcome.err
    assert "sglang extra" in outcome.err
    assert "is not a program" in embed(None, *flags, "bare/python", status=2).err
    assert "need --backend sglang" in embed(None, "--tp-size", 2, status=2).err
    assert "need --backend sglang" in embed(None, flags[-1], sys.executable, status=2).err


def test_the_engine_dies_with_a_killed_parent(stand_in, tiny_model, tmp_path):
    stand_in.fail("hangs")
    prompts = write_prompts(tmp_path / "prompts.jsonl", PROMPTS)
    paths = ["--model", tiny_model(), "--prompts", prompts, "--out", tmp_path / "cache"]
    with started(["tensorkiln", "embed", *paths, *stand_in.flags], tmp_path / "log") as family:

        def busy():
            assert family.process.poll() is None, family.output
            return [start for start in stand_in.starts if start["requests"]]

        [start] = wait_for(busy, "a request")
        rendezvous = start["environment"]["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"]
        folder = Path(rendezvous.removeprefix("file://")).parent
        assert folder.is_dir()
        assert len(stand_in.running) == 2
        os.kill(family.process.pid, signal.SIGKILL)
        wait_for(lambda: not stand_in.running, "the engine to go")
    assert not folder.exists()
