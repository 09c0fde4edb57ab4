import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from tensorkiln import KilnError, ProbeDataset
from tensorkiln.probes import demo
from tensorkiln.probes.read.unpickle import load_plain
from tests.probes.conftest import (
    FIXTURE,
    NAMES,
    OUT,
    assert_same_item,
    edit,
    expected,
    flip_a_bit,
    set_a_value,
    the_value,
)

ITEM = OUT / "causal_forcing/prompt_0001.pt"


def test_it_opens_a_moved_dataset_and_one_with_only_the_documented_fields(probe):
    probe()
    for root in (OUT.rename("moved"), FIXTURE / "expected"):
        dataset = ProbeDataset(root)
        for item, name in zip(dataset, NAMES, strict=True):
            assert_same_item(item, expected(name))
        assert list(dataset.inventory["path"]) == [f"{root.absolute()}/{n}.pt" for n in NAMES]


def test_it_selects_by_family_prompt_and_role():
    root = FIXTURE / "expected"
    [item] = ProbeDataset(root, families="hy_worldplay", prompt_ids=[1], roles=["late", "early"])
    assert list(item["features"]) == ["late", "early"]
    assert item["features"]["late"].equal(expected(NAMES[5])["features"]["late"])
    assert list(ProbeDataset(root, prompt_ids=0).inventory["prompt_id"]) == [0, 0, 0]
    for choice in ({"families": "wan"}, {"prompt_ids": [0, 9]}, {"roles": "last"}):
        with pytest.raises(KilnError, match=r"has no .*It has"):
            ProbeDataset(root, **choice)
    with pytest.raises(KilnError, match=r"has no manifest\.json"):
        ProbeDataset(FIXTURE)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_features_are_mapped_and_writing_to_them_leaves_the_file_alone(probe):
    probe()
    item = ProbeDataset(OUT)[3]
    assert str(ITEM.resolve()) in Path("/proc/self/maps").read_text()
    item["features"]["early"].zero_()
    assert_same_item(ProbeDataset(OUT)[3], expected(NAMES[3]))


def test_a_split_is_by_prompt_seeded_and_the_same_for_every_family(probe):
    demo.write_demo_snapshots(Path("demo"), prompts=8, width=1)
    probe(self_root="demo/self", causal_root=None, hy_root="demo/hy", max_prompts="all")
    dataset = ProbeDataset(OUT)
    train, test = dataset.split(0.25)
    assert (len(train), len(test)) == (12, 4)
    assert sorted(train.prompt_ids + test.prompt_ids) == list(range(8))
    assert [item["prompt_id"] for item in test] == 2 * test.prompt_ids
    assert ProbeDataset(OUT, families="hy_worldplay").split(0.25)[1].prompt_ids == test.prompt_ids
    assert dataset.split(0.25, seed=1)[1].prompt_ids != test.prompt_ids
    assert [len(part) for part in dataset.split(0.01)] == [14, 2]
    with pytest.raises(KilnError, match="two prompts or more"):
        ProbeDataset(OUT, prompt_ids=0).split()


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        Path.unlink,
        lambda path: os.truncate(path, 99),
        lambda path: shutil.copy(path.with_name("prompt_0000.pt"), path),
    ],
)
def test_an_item_that_disagrees_with_the_manifest_is_refused(probe, damage):
    probe()
    dataset = ProbeDataset(OUT)
    assert dataset[3]["prompt_id"] == 1
    damage(ITEM)
    with pytest.raises(KilnError, match=r"prompt_0001\.pt is missing or disagrees.*probe` again"):
        dataset[3]
    assert dataset[2]["prompt_id"] == 0


def test_without_checksums_a_swapped_item_is_still_refused(snapshots):
    shutil.copytree(FIXTURE / "expected", OUT)
    shutil.copy(ITEM.with_name("prompt_0000.pt"), ITEM)
    with pytest.raises(KilnError, match="disagrees"):
        ProbeDataset(OUT)[3]


def test_without_checksums_an_item_of_another_size_is_still_refused(snapshots):
    shutil.copytree(FIXTURE / "expected", OUT)
    edit(ITEM, lambda item: item["features"].pop("early"))
    with pytest.raises(KilnError, match="disagrees"):
        ProbeDataset(OUT, roles="final")[3]


def test_an_item_replaced_between_its_checksum_and_its_loading_is_not_returned(probe, monkeypatch):
    def publish_then_load(path, **options):
        monkeypatch.setattr("tensorkiln.probes.read.dataset.load_plain", load_plain)
        set_a_value(2)
        probe()
        return load_plain(path, **options)

    set_a_value(1)
    probe()
    monkeypatch.setattr("tensorkiln.probes.read.dataset.load_plain", publish_then_load)
    assert the_value(ProbeDataset(OUT)[3]) == 1


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_reader_keeps_its_view_until_it_is_closed(probe, monkeypatch, hard_links):
    def refuse(*_):
        raise PermissionError

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    set_a_value(1)
    probe()
    reader = pickle.loads(pickle.dumps(ProbeDataset(OUT)))
    for value in (2, 3):
        set_a_value(value)
        probe()
        assert (the_value(reader[3]), the_value(ProbeDataset(OUT)[3])) == (1, value)
    del reader
    probe()
    assert len(list(OUT.rglob("*.pt"))) == 6


def test_workers_batch_items():
    dataset = ProbeDataset(FIXTURE / "expected", roles="final")
    [batch] = DataLoader(dataset, batch_size=6, num_workers=1)
    assert batch["features"]["final"].shape == (6, 2, 4, 231, 2)
    assert batch["prompt_id"].tolist() == [0, 1] * 3


def test_the_reader_needs_none_of_the_writers_dependencies():
    absent = ["dagster", "transformers", "pydantic", "cyclopts", "pandas", "matplotlib", "rich"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}));"
        "from tensorkiln import ProbeDataset; print(ProbeDataset(sys.argv[1])[1]['seed'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, FIXTURE / "expected"]) == b"101\n"
