"""The back end in a project: its resource, and the processes that `auto` stands for."""

import sys

import pytest

from tensorkiln import Cache
from tensorkiln.core.errors import InputError
from tensorkiln.resources.encoder import EncoderResource, PromptEncoder
from tensorkiln.resources.torchrun import Torchrun
from tensorkiln.text.settings import EmbedSettings
from tests.platform.conftest import project, train  # noqa: F401
from tests.tiny import PROMPTS, assert_holds


def test_a_backfill_runs_one_engine_for_each_tp_size_gpus(
    project,  # noqa: F811
    train,  # noqa: F811
    stand_in,
    tiny_model,
    monkeypatch,
):
    asked, command = [], Torchrun._command

    def with_one_process(self, launch, processes):
        asked.append(processes)
        return command(self, launch, 1)

    monkeypatch.setattr(Torchrun, "_command", with_one_process)
    (project.root / "engine").symlink_to(sys.prefix)
    engine = {"backend": "sglang", "tp_size": 2, "sglang_python": "engine/bin/python"}
    # No machine has these GPUs, so the engine runs on the CPU.
    train(compute={"devices": [90, 91, 92, 93, 94, 95]}, **engine)
    project.run("backfill")
    assert asked == [3]
    [start] = stand_in.starts
    assert not {"RANK", "WORLD_SIZE", "MASTER_PORT"} & start["environment"].keys()
    assert not stand_in.running
    assert project.metadata("train", "shards", partition="0")["encoder"]["backend"] == "sglang"
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS)
    train()
    assert project.status("train")["state"] == "fresh"


def test_a_run_may_choose_another_back_end():
    entry = EmbedSettings(model="m", prompts=["p"], out="o", recipe={"max_length": 9})
    assert EncoderResource.of(entry).applied_to(entry).model_dump() == entry.model_dump()
    chosen = PromptEncoder(backend="sglang", tp_size=2).applied_to(entry)
    assert (chosen.backend, chosen.tp_size) == ("sglang", 2)
    with pytest.raises(InputError, match="backend: Input should be 'transformers' or 'sglang'"):
        PromptEncoder(backend="vllm").applied_to(entry)
