import itertools
import os
import shutil
from pathlib import Path

import pytest
from pydantic import ValidationError

from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.update import update
from tests.probes.conftest import (
    CAUSAL,
    FAMILIES,
    FIXTURE,
    FLAGS,
    NAMES,
    OUT,
    assert_expected_dataset,
    assert_same_item,
    edit,
    expected,
    load,
    manifest,
)

FOURTH = {
    "root": "causal",
    "layout": "causal_forcing",
    "layers": [29, 22, 14, 7],
    "variant": "mine",
    "timesteps": [4, 3, 2, 1],
    "grid": [1, 11, 21],
}


def test_output_equals_the_documented_format(probe):
    assert probe(output_root="expected").json["built"] == NAMES
    assert_expected_dataset(Path("expected"))
    found, wanted = manifest(Path("expected")), manifest(FIXTURE / "expected")
    for entry, documented in zip(found.pop("inventory"), wanted.pop("inventory"), strict=True):
        documented["bytes"] = os.path.getsize(documented["path"])
        assert documented.items() <= entry.items()
    assert found == wanted


@pytest.mark.parametrize("kept", [k for k in itertools.product([0, 1], repeat=3) if 0 < sum(k) < 3])
def test_any_subset_of_the_roots_works(probe, kept):
    roots = ["self_root", "causal_root", "hy_root"]
    probe(**{root: None for root, keep in zip(roots, kept, strict=True) if not keep})
    assert list(manifest()["source_roots"]) == list(itertools.compress(FAMILIES, kept))
    assert len(manifest()["inventory"]) == 2 * sum(kept)


@pytest.mark.parametrize("flag", [["--gpu"], ["--gpu", "3"], ["--gpu=0,1"]])
def test_gpu_is_named_as_unused(probe, flag):
    assert "--gpu is not used" in probe(*flag).err
    assert_expected_dataset()


def test_with_a_number_a_missing_snapshot_is_an_error(probe):
    error = probe(max_prompts=None, status=2).err  # the default is ten
    assert "runs/prompt_*.pt for prompt 2, 3, 4, 5, 6, 7, 8, 9. Lower --max-prompts" in error
    assert not (OUT / "manifest.json").exists()
    assert probe().json["built"] == []


def test_with_all_the_prompts_that_a_family_lacks_wait(probe):
    CAUSAL.rename("late.pt")
    result = probe(max_prompts="all").json
    assert (manifest()["prompt_ids"], result["waiting"]) == ([0], [1])
    assert result["items"][1]["reason"] == "no snapshot yet from causal_forcing"
    Path("late.pt").rename(CAUSAL)
    assert probe(max_prompts="all").json["built"] == NAMES[1::2]
    assert_expected_dataset()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"self_root": "typo"}, "typo is not a folder"),
        ({"self_root": "hy", "max_prompts": "all"}, "hy/runs/prompt_*.pt: 0 prompts"),
        ({"self_root": None, "causal_root": None, "hy_root": None}, "no snapshots are given"),
        ({"max_prompts": 0}, "--max-prompts"),
        ({"chunks": 0}, "--chunks"),
        ({"output_root": CAUSAL}, "is a file"),
    ],
)
def test_bad_usage_is_explained(probe, changes, message):
    assert message in probe(status=2, **changes).err
    assert not (OUT / "manifest.json").exists()


def test_a_fourth_family_is_data(probe):
    update(ProbeSettings(**FLAGS, families={"fourth": FOURTH}))
    assert list(manifest()["source_roots"]) == [*FAMILIES, "fourth"]
    item, causal = load(OUT / "fourth/prompt_0001.pt"), expected("causal_forcing/prompt_0001")
    assert item["features"]["early"].equal(causal["features"]["final"])
    assert (item["model_family"], item["model_variant"]) == ("fourth", "mine")
    assert item["timesteps"].tolist() == [4, 3, 2, 1]
    assert item["coords"][-1].tolist() == [0, 10, 20]


@pytest.mark.parametrize(
    "families",
    [
        {"../up": FOURTH},
        {"report": FOURTH},
        {"self_forcing": FOURTH},
        {"fourth": FOURTH | {"layers": []}},
        {"fourth": FOURTH | {"layers": [1, 2, 2]}},
        {"fourth": FOURTH | {"layers": {"": 1}}},
        {"fourth": FOURTH | {"layout": "recorded"}},
        {"fourth": FOURTH | {"timesteps": None}},
    ],
)
def test_a_bad_family_is_refused(families):
    with pytest.raises(ValidationError):
        ProbeSettings(**FLAGS, families=families)


def test_warnings_are_given_on_every_run(probe):
    assert probe().err == ""  # HY's placeholder is no disagreement
    edit(CAUSAL, lambda saved: saved.update(prompt="a fox"))
    for _ in range(2):
        outcome = probe(steps=3, max_tokens=30)
        assert "self_forcing has 231 tokens but 30 coords" in outcome.err
        assert "hy_worldplay has 4 timesteps but 3 steps" in outcome.err
        assert "'synthetic prompt 1' in self_forcing but 'a fox' in causal_forcing" in outcome.err
    offenders = {check["name"]: check["offenders"] for check in outcome.json["checks"]}
    assert offenders["tokens_match_coords"] == NAMES[:4]


def test_the_old_scripts_dataset_is_replaced(probe):
    shutil.copytree(FIXTURE / "expected", OUT)
    assert probe().json["built"] == NAMES
    assert_same_item(load(OUT / f"{NAMES[0]}.pt"), expected(NAMES[0]))


def test_everything_follows_the_umask(probe):
    before = os.umask(0o002)
    try:
        probe()
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in OUT.rglob("*")} == {0o664, 0o775}


def test_items_that_leave_the_dataset_are_counted(probe):
    assert probe().json["removed"] == []
    assert probe("--dry-run", hy_root=None).json["removed"] == NAMES[4:]
    assert probe(hy_root=None).json["removed"] == NAMES[4:]
