"""No snapshot vanishes in silence, and no folder gets what it should not."""

import os
import shutil
from pathlib import Path

import pytest

from tests.checkpoints.runs import close_folder
from tests.probes.conftest import CAUSAL, HY, NAMES, OUT, SELF, manifest


@pytest.mark.parametrize("closed", ["self", SELF.parent, CAUSAL.parent, HY.parents[3]])
def test_a_closed_folder_is_not_an_empty_one(probe, monkeypatch, closed):
    probe()
    close_folder(monkeypatch, closed)
    assert f"{closed}: Permission denied" in probe(max_prompts="all", status=1).err
    assert len(manifest()["inventory"]) == 6


@pytest.mark.parametrize("link", [SELF, CAUSAL.parent, HY.parents[3]])
def test_a_link_to_nothing_is_an_error(probe, link):
    link.symlink_to(link.rename("volume").absolute())
    assert probe(max_prompts="all").json["built"] == NAMES
    Path("volume").rename("unmounted")
    assert f"{link} is a link to" in probe(max_prompts="all", status=2).err


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_what_is_not_used_is_named(probe, flags):
    shutil.copy(SELF, SELF.with_stem("prompt_01_retry"))
    said = probe(*flags, max_prompts=1).err
    assert "self/runs/prompt_01_retry.pt" in said
    assert "--max-prompts 1 leaves out the snapshots of prompt 1." in said
    assert "--max-tokens is not used" not in probe(*flags, max_tokens=239).err
    only_hy = {"self_root": None, "causal_root": None}
    assert "--max-tokens is not used" in probe(*flags, max_tokens=239, **only_hy).err


@pytest.mark.parametrize("name", ["notes.txt", "self_forcing/notes.txt", "report/mine.png"])
def test_a_folder_of_other_files_is_refused(probe, name):
    (OUT / name).parent.mkdir(parents=True)
    (OUT / name).touch()
    before = set(OUT.rglob("*"))
    for flags in ([], ["--dry-run"]):
        assert "is not a probe dataset" in probe(*flags, status=2).err
    assert set(OUT.rglob("*")) == before


def test_clutter_and_files_added_to_a_dataset_are_let_be(probe):
    (OUT / "lost+found").mkdir(parents=True)
    (OUT / ".gitkeep").touch()
    probe()
    (OUT / "notes.txt").touch()
    assert probe(chunks=1).json["built"] == NAMES


@pytest.mark.parametrize("changes", [{"self_root": "hy", "max_prompts": "all"}, {"steps": 9}])
def test_a_failed_first_run_leaves_nothing(probe, changes):
    probe(output_root="new/deep/out", status=2, **changes)
    assert not Path("new").exists()
    OUT.mkdir()
    probe(status=2, **changes)
    assert os.listdir(OUT) == []


def test_a_snapshot_is_called_what_it_is(probe):
    HY.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{HY} is a Git LFS pointer. Fetch it" in probe(status=2).err
