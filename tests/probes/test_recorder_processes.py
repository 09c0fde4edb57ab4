"""The recorder under a kill, a full disk and several ranks."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tensorkiln import KilnError, Recorder
from tensorkiln.probes.recorder import folder
from tensorkiln.probes.snapshots import recorded

SAME = torch.nn.Identity()
# A child works only on tensors too small for torch's thread pool.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(count=3, before=lambda prompt_id: None):
    """Records what is missing, and says what that was."""
    recorder = Recorder("mine", {"x": SAME}, call="each")
    missing = sorted(set(range(count)) - recorder.done())
    for prompt_id in missing:
        before(prompt_id)
        with recorder.prompt(prompt_id):
            for step in range(2):
                SAME(torch.full((64, 64), 10.0 * prompt_id + step))
    return missing


def assert_whole(count):
    files = sorted(path for path in Path("mine").rglob("*") if path.is_file())
    assert [path.name for path in files] == [f"prompt_000{n}.safetensors" for n in range(count)]
    for prompt_id, path in enumerate(files):
        steps = load_file(path)["features/x"][0]
        assert [one.unique().item() for one in steps] == [10 * prompt_id, 10 * prompt_id + 1]


def forked(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    return process.exitcode


# The description takes three calls of `_bytes`, so the sixth is in the middle of the data.
@pytest.mark.parametrize(
    ("owner", "name", "call"), [(SAME, "forward", 2), (recorded, "_bytes", 6), (os, "link", 1)]
)
def test_a_killed_script_goes_on_from_its_whole_prompts(owner, name, call):
    def arm(prompt_id):
        real, calls = getattr(owner, name), iter(range(1, 99))

        def dying(*arguments):
            if next(calls) == call:
                signal.raise_signal(signal.SIGKILL)
            return real(*arguments)

        if prompt_id == 1:
            setattr(owner, name, dying)

    assert forked(lambda: script(before=arm)) == -signal.SIGKILL
    assert len(os.listdir("mine/.unfinished")) == (owner is not SAME)
    assert script() == [1, 2]
    assert_whole(3)


def test_a_full_disk_is_explained_and_leaves_no_part():
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(KilnError, match=r"prompt_0001\.safetensors: File too large\. Raise"):
            script()

    script(1)
    assert forked(limited) == 0
    assert_whole(1)


@pytest.mark.parametrize("value", [1.0, 2.0])
def test_a_rank_that_is_overtaken_while_saving_the_same_prompt(monkeypatch, value):
    def save(value):
        with Recorder("mine", {"x": SAME}).prompt(0):
            SAME(torch.tensor([value]))

    def overtaken(path):
        monkeypatch.setattr(folder, "sync", real)
        save(1.0)
        real(path)

    real = folder.sync
    monkeypatch.setattr(folder, "sync", overtaken)
    if value == 1:
        save(value)
    else:
        with pytest.raises(KilnError, match="other values"):
            save(value)
    assert load_file("mine/prompt_0000.safetensors")["features/x"].item() == 1


def test_ranks_share_a_folder():
    Path("ranks.py").write_text("""
import torch, torch.distributed as dist
from tensorkiln import Recorder

dist.init_process_group("gloo")
same = torch.nn.Identity()
recorder = Recorder("mine", {"x": same}, call="each")
# The sampler gives one of the nine prompts to both ranks.
for prompt_id in torch.utils.data.DistributedSampler(range(9)):
    dist.barrier()
    with recorder.prompt(prompt_id):
        for step in range(2):
            same(torch.full((64, 64), 10.0 * prompt_id + step))
dist.barrier()
assert recorder.done() == set(range(9))
dist.destroy_process_group()
""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "--local-addr=127.0.0.1", "ranks.py"], check=True)
    assert_whole(9)
