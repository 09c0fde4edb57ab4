"""`manifest.json` as version 0.1.0 wrote it, and as damage leaves it."""

import json
import shutil
from pathlib import Path

import pytest

from tensorkiln import KilnError, ProbeDataset
from tests.probes.conftest import OUT, expected, files, manifest

# Never write it again: it stands for what users have stored.
SAMPLE = Path(__file__).with_name("written_by_0_1_0")
MANIFEST = OUT / "manifest.json"


def test_a_dataset_of_0_1_0_opens_and_stays_fresh(cli, snapshots):
    root = shutil.copytree(SAMPLE, Path("probes"))
    names = ["self_forcing/prompt_0000", "hy_worldplay/prompt_0000"]
    for item, name in zip(ProbeDataset(root), names, strict=True):
        assert item["features"]["late"].equal(expected(name)["features"]["late"][:1, :2])
    before = files(root)
    flags = "--self-root self --hy-root hy --out probes --chunks 1 --steps 2 --max-prompts 1"
    result = cli("probe", *flags.split(), "--json").json
    assert (result["built"], result["published"]) == ([], False)
    assert before.items() <= files(root).items()


def changed(**fields):
    return lambda found: json.dumps(found | fields)


def in_entry(change):
    return lambda found: (change(found["inventory"][1]), json.dumps(found))[1]


DAMAGE = {
    "cut": lambda found: json.dumps(found)[:99],
    "zeros": lambda _: "\0" * 99,
    "nested": lambda _: "[" * 100_000,
    "a list": lambda _: "[]",
    "a flipped digit": changed(dataset_version=3),
    "a flipped digit, downwards": changed(dataset_version=0),
    "a version in quotes": changed(dataset_version="1"),
    "a flipped key": lambda found: json.dumps(found).replace("dataset_v", "dataset_w"),
    "no inventory": changed(inventory=None),
    "other roles": changed(roles=["earlx"]),
    "an item twice": in_entry(lambda entry: entry.update(prompt_id=0)),
    "a family that is a path": in_entry(lambda entry: entry.update(family="../x")),
}
for key in ("family", "prompt_id", "bytes", "checksum", "shape", "settings_fingerprint", "prompt"):
    DAMAGE[f"no {key}"] = in_entry(lambda entry, key=key: entry.pop(key))
    DAMAGE[f"a wrong {key}"] = in_entry(lambda entry, key=key: entry.update({key: [{}]}))


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_called_damage_and_restored(probe, damage):
    probe()
    before = manifest()
    MANIFEST.write_text(damage(manifest()))
    with pytest.raises(KilnError, match=r"manifest\.json is damaged .* which restores it"):
        ProbeDataset(OUT)
    outcome = probe()
    assert "manifest.json is damaged" in outcome.err
    assert (outcome.json["built"], manifest()) == ([], before)


def test_a_wrong_value_of_the_right_type_is_restored(probe):
    probe()
    before = manifest()
    MANIFEST.write_text(in_entry(lambda entry: entry.update(prompt="another"))(manifest()))
    assert (probe().json["built"], manifest()) == ([], before)


def test_with_no_records_the_remedy_works(probe):
    probe()
    before = manifest()
    shutil.rmtree(OUT / ".kiln")
    MANIFEST.write_text(MANIFEST.read_text()[:99])
    assert "is damaged (" in probe(status=2).err
    MANIFEST.rename("away.json")
    probe()
    assert manifest() == before
