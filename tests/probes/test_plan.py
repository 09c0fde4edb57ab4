"""An item is rebuilt only if its source's content or the settings changed, or it is damaged."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.core.errors import KilnError
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.update import build_needed
from tensorkiln.probes.write.plan import plan, writing
from tensorkiln.probes.write.publish import publish
from tests.probes.conftest import (
    CAUSAL,
    FLAGS,
    HY,
    NAMES,
    OUT,
    assert_expected_dataset,
    files,
    flip_a_bit,
    load,
    manifest,
    set_a_value,
    the_value,
)

ITEM = OUT / "causal_forcing/prompt_0001.pt"


def reasons(probe, **changes):
    items = probe("--dry-run", **changes).json["items"]
    return [item["reason"] for item in items if item["state"] != "fresh"]


def test_with_nothing_changed_no_item_or_snapshot_is_read_or_written(probe, monkeypatch):
    probe()
    before = files()
    monkeypatch.setattr("tensorkiln.core.fingerprint.digest_file", pytest.fail)
    result = probe().json
    assert (result["built"], result["published"], files()) == ([], False, before)


def test_a_dry_run_changes_nothing(probe):
    assert probe("--dry-run").json["to_build"] == NAMES
    assert not OUT.exists()


def test_touching_copying_and_moving_rebuild_nothing(probe):
    probe()
    CAUSAL.touch()
    shutil.copytree(HY.parents[3], "hy/shard_gpu5")
    Path("self").rename("elsewhere")
    OUT.rename("moved")
    assert probe(self_root="elsewhere", output_root="moved").json["built"] == []
    assert manifest(Path("moved"))["inventory"][0]["path"] == "moved/self_forcing/prompt_0000.pt"


def test_an_edit_is_found_even_with_the_same_size_and_time(probe):
    set_a_value(1)
    probe()
    then = CAUSAL.stat()
    set_a_value(2)
    os.utime(CAUSAL, ns=(then.st_atime_ns, then.st_mtime_ns))
    assert CAUSAL.stat().st_size == then.st_size
    assert reasons(probe) == ["its snapshot changed"]
    assert probe().json["built"] == ["causal_forcing/prompt_0001"]
    assert the_value(load(ITEM)) == 2


def test_a_setting_rebuilds_the_items_that_depend_on_it(probe):
    probe()
    assert reasons(probe, max_tokens=239) == ["the settings changed"] * 4
    assert probe(chunks=3).json["built"] == NAMES
    assert load(ITEM)["features"]["late"].shape == (3, 4, 231, 2)


def test_prompts_and_families_leave_and_return_for_free(probe):
    probe()
    assert probe(max_prompts=1, hy_root=None).json["built"] == []
    assert len(manifest()["inventory"]) == 2
    assert probe().json["built"] == []
    assert len(manifest()["inventory"]) == 6


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 99)])
def test_only_a_damaged_item_is_rebuilt(probe, damage):
    probe()
    before = manifest()
    damage(ITEM)
    assert reasons(probe) == ["its file is damaged or gone"]
    assert probe().json["built"] == ["causal_forcing/prompt_0001"]
    assert manifest() == before
    assert_expected_dataset()


@pytest.mark.parametrize(
    "lose",
    [
        (OUT / "manifest.json").unlink,
        lambda: os.truncate(OUT / "manifest.json", 50),
        lambda: shutil.rmtree(OUT / ".kiln"),
        lambda: [path.write_text("[") for path in OUT.glob(".kiln/**/*.json")],
    ],
)
def test_lost_bookkeeping_is_restored_with_nothing_built(probe, lose):
    probe()
    before = manifest()
    lose()
    assert probe().json["built"] == []
    assert manifest() == before


def test_an_item_damaged_while_it_awaits_the_publish_is_rebuilt(probe):
    with writing(ProbeSettings(**FLAGS)) as planned:
        list(build_needed(planned, planned.items))
    flip_a_bit(OUT / ".kiln/staged" / ITEM.relative_to(OUT))
    assert probe().json["built"] == ["causal_forcing/prompt_0001"]
    assert_expected_dataset()


def test_publish_waits_for_every_item_built_in_separate_runs(probe):
    settings = ProbeSettings(**FLAGS)
    with writing(settings) as planned:
        list(build_needed(planned, planned.items[:5]))
    with writing(settings) as planned:
        with pytest.raises(KilnError, match="hy_worldplay/prompt_0001: not built yet"):
            publish(planned)
        assert len(list(build_needed(planned, planned.items))) == 1
    with writing(settings) as planned:
        assert publish(planned)
    assert_expected_dataset()


@given(st.sets(st.integers(0, 12)), st.sets(st.integers(0, 12)), st.integers(1, 6))
def test_all_wants_the_prompts_in_common_whatever_their_padding(self_ids, hy_ids, digits):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        paths = [f"runs/prompt_{n:0{digits}d}.pt" for n in self_ids]
        paths += [f"shard_gpu{n % 3}/runs/prompt_{n:0{digits}d}/forward/{HY.name}" for n in hy_ids]
        for path in paths:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).touch()
        planned = plan(ProbeSettings(self_root=root, hy_root=root, output_root=root / "out"))
    assert [item.prompt_id for item in planned.wanted] == 2 * sorted(self_ids & hy_ids)
    assert {i.prompt_id for i in planned.items if i.state == "waiting"} == self_ids ^ hy_ids
