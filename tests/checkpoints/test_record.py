"""`conversion.json` as version 0.1.0 wrote it, and as damage leaves it."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.checkpoints.export import json_file
from tensorkiln.checkpoints.record import checks_of, read_conversion, warnings_of
from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import digest_file
from tests.checkpoints.runs import contents, read_json

# Never write it again: it stands for what users have stored.
SAMPLE = Path(__file__).with_name("written_by_0_1_0")
TEXT = (SAMPLE / "release/conversion.json").read_text()
RECORD = json.loads(TEXT)
RELEASE = Path("release")


@pytest.fixture
def again(cli, tmp_path, monkeypatch):
    """Runs the command that made the sample, on a copy."""
    monkeypatch.chdir(shutil.copytree(SAMPLE, tmp_path / "sample"))
    flags = ["--ckpt-path", "run", "--hf-config", "config", "--out", RELEASE, "--json"]
    return lambda *more, status=0: cli("convert", *flags, *more, status=status)


def test_a_release_of_0_1_0_stays_fresh(again):
    assert RECORD["epoch"] == 45  # the end of step=200-loss=1.45
    assert again("--dry-run").json["state"] == "fresh"
    assert not again("--recheck").json["converted"]
    assert contents(RELEASE) == contents(SAMPLE / RELEASE)


@pytest.mark.parametrize(
    ("changes", "state"),
    [
        ({"do_sample": True}, "stale"),
        ({"max_new_tokens": 7}, "stale"),
        ({"do_sample": False, "top_k": 50}, "fresh"),
        ({"num_beams": 4, "architectures": ["LlamaForSequenceClassification"]}, "fresh"),
    ],
)
def test_a_release_of_0_1_0_is_stale_only_if_it_hid_generation_settings(again, changes, state):
    """That version wrote the same generation_config.json whatever config.json said."""
    for path in (Path("config/config.json"), RELEASE / "config.json"):
        path.write_bytes(content := json_file(read_json(path) | changes))
    files = RECORD["files"] | {path.name: {"bytes": len(content), "xxh3_128": digest_file(path)}}
    (RELEASE / "conversion.json").write_text(json.dumps(RECORD | {"files": files}))
    found = again("--dry-run").json
    assert (found["state"], "hides the generation" in found["reason"]) == (state, state == "stale")


def test_todays_release_has_the_same_files_and_keys(again):
    shutil.rmtree(RELEASE)
    again()
    record = read_json(RELEASE / "conversion.json")
    assert (record["files"], record["source"]) == (RECORD["files"], RECORD["source"])
    assert record.keys() == RECORD.keys()


DAMAGE = {
    "cut": (TEXT[:200], ""),
    "empty": ("", "it is empty"),
    "zeros": ("\0" * 99, "it is all zeros"),
    "nested": ("[" * 100_000, ""),
    "a list": ("[]", ""),
    "a flipped digit": (json.dumps(RECORD | {"format_version": 3}), "format_version"),
    "a flipped digit, downwards": (json.dumps(RECORD | {"format_version": 0}), "format_version"),
    "a wrong type": (json.dumps(RECORD | {"files": []}), "files"),
    "a missing key": (TEXT.replace('"xxh3_128"', '"xxh3_129"', 1), "xxh3_128"),
    "a path": (TEXT.replace('"config.json": {', '"../config.json": {'), "../config.json"),
}


@pytest.mark.parametrize(("text", "place"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_called_damage_and_its_remedy_works(again, text, place):
    (RELEASE / "conversion.json").write_text(text)
    before = contents(RELEASE)
    for flags in ([], ["--dry-run"]):
        error = again(*flags, status=2).err
        assert "conversion.json is damaged" in error
        assert place in error
        assert "Upgrade" not in error
    assert contents(RELEASE.rename("away")) == before
    assert again("--dry-run").json["state"] == "missing"


@given(st.integers(0, len(TEXT) - 1), st.integers(0, 7))
def test_a_flipped_bit_is_refused_or_leaves_a_usable_record(tmp_path_factory, place, bit):
    folder, content = tmp_path_factory.mktemp("flipped"), bytearray(TEXT.encode())
    content[place] ^= 1 << bit
    (folder / "conversion.json").write_bytes(content)
    try:
        record = read_conversion(folder)
    except InputError as error:
        assert "is damaged" in str(error)  # noqa: PT017
    else:
        assert len(list(map(str, checks_of(record)))) == 4
        assert len(warnings_of(record)) == 5
