"""Snapshots as people save them are read rightly, and bad ones are refused by place."""

import argparse
import os
import shutil
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch

from tensorkiln.probes.write import build
from tests.probes.conftest import (
    CAUSAL,
    HY,
    NAMES,
    OUT,
    SELF,
    assert_expected_dataset,
    edit,
    flip_a_bit,
    load,
    set_a_value,
    the_value,
)

TWIN = Path("hy/shard_gpu7/runs/prompt_1/forward/final_hidden_snapshots.npz")


def hy_row(arrays):
    labels = zip(arrays["stages"], arrays["chunks"], arrays["steps"], strict=True)
    return list(labels).index(("block_26", 1, 2))


def take_rows(arrays, rows):
    arrays.update({key: arrays[key][rows] for key in ("stages", "chunks", "steps", "features")})


def each_record(convert):
    def change(saved):
        saved["features"] = {key: convert(record) for key, record in saved["features"].items()}

    return lambda: edit(CAUSAL, change)


def replace_record(key, record):
    return lambda: edit(CAUSAL, lambda saved: saved["features"].update({key: record}))


def hy_array(name, convert):
    return lambda: edit(HY, lambda arrays: arrays.update({name: convert(arrays[name])}))


def rewrite_pickle(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            assert old in data or not name.endswith("data.pkl")
            archive.writestr(name, data.replace(old, new) if name.endswith("data.pkl") else data)


def with_extras():
    args = argparse.Namespace(out=Path("/a"), other=PureWindowsPath("C:/a"), rate=np.float32(1))
    extras = {"args": args, "names": np.array(["a"]), "none": np.empty(0), "seed": np.int64(101)}
    edit(SELF, lambda saved: saved.update(extras, run_index=torch.tensor(1)))


def with_twin():
    TWIN.parent.mkdir(parents=True)
    shutil.copy(HY, TWIN)
    edit(TWIN, lambda arrays: take_rows(arrays, slice(None, None, -1)))


def with_other_twin():
    with_twin()
    edit(TWIN, lambda arrays: arrays["features"][hy_row(arrays)].fill(1))


def with_twin_at_other_coords():
    with_twin()
    edit(TWIN, lambda arrays: arrays.update(coords=arrays["coords"] + 1))


def with_repeated_row(value=None):
    def change(arrays):
        take_rows(arrays, [*range(60), hy_row(arrays)])
        if value is not None:
            arrays["features"][-1] = value

    edit(HY, change)


SAME = {
    "namespace, paths and numpy": with_extras,
    "numpy 1": lambda: (with_extras(), rewrite_pickle(SELF, b"numpy._core", b"numpy.core")),
    "saved from a GPU": lambda: rewrite_pickle(SELF, b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:3"),
    "old format": lambda: edit(SELF, lambda _: None, _use_new_zipfile_serialization=False),
    "float64": each_record(torch.Tensor.double),
    "numpy records": each_record(torch.Tensor.numpy),
    "with gradients": each_record(torch.Tensor.requires_grad_),
    "transposed in memory": each_record(lambda record: record.T.contiguous().T),
    "a NaN past the chunks": replace_record("14:2:0", torch.full((231, 2), torch.nan)),
    "column order": hy_array("features", np.asfortranarray),
    "big-endian": hy_array("features", lambda features: features.astype(">f4")),
    "stages as bytes": hy_array("stages", lambda stages: stages.astype("S")),
    "an equal twin": with_twin,
    "an equal row twice": with_repeated_row,
    "strays": lambda: [Path(f"self/runs/prompt_{n}").touch() for n in ("01.pt.tmp", "old.pt")],
}


@pytest.mark.parametrize("change", SAME.values(), ids=SAME)
def test_the_same_values_give_the_same_dataset(probe, change):
    change()
    probe()
    assert_expected_dataset()


def test_large_snapshots_are_mapped_and_give_the_same_dataset(probe, monkeypatch):
    monkeypatch.setattr("tensorkiln.probes.write.normalise._MAP_ABOVE_BYTES", 0)
    SAME["old format"]()
    probe()
    assert_expected_dataset()


def cut(path, size):
    return lambda: os.truncate(path, size)


def set_hy_nan():
    edit(HY, lambda arrays: arrays["features"][hy_row(arrays), 3].fill(np.nan))


def drop_self_record():
    edit(SELF, lambda saved: saved["records"]["block_22_hidden"].pop("0:3"))


def drop_hy_row():
    edit(HY, lambda arrays: take_rows(arrays, np.arange(60) != hy_row(arrays)))


def misname():
    edit(SELF, lambda saved: saved.update(run_index=7))


AT = "layer 14, chunk 1, step 2"
HY_AT = "layer 26, chunk 1, step 2"
BAD = [
    ("records_complete", SELF, drop_self_record, "layer 22, chunk 0, step 3"),
    ("records_complete", HY, drop_hy_row, HY_AT),
    ("shapes_agree", CAUSAL, replace_record("14:1:2", torch.ones(1, 2)), f"{AT} is float32 [1, 2]"),
    ("shapes_agree", CAUSAL, replace_record("7:0:0", torch.ones(231, 3)), "but layer 7, chunk 0"),
    ("shapes_agree", CAUSAL, replace_record("14:1:2", None), AT),
    ("shapes_agree", CAUSAL, each_record(torch.Tensor.long), "step 0 is int64 [231, 2]"),
    ("widths_agree", CAUSAL, each_record(lambda record: record[:, :1]), "width 1"),
    ("values_finite", CAUSAL, lambda: set_a_value(torch.nan), f"a NaN at {AT}"),
    ("values_finite", CAUSAL, lambda: set_a_value(-torch.inf), f"an infinity at {AT}"),
    ("values_finite", HY, set_hy_nan, f"a NaN at {HY_AT}"),
    ("values_fit_float16", CAUSAL, lambda: set_a_value(-65520), f"65520 at {AT}"),
    ("duplicates_agree", HY, with_other_twin, f"{TWIN} differ in {HY_AT}"),
    ("duplicates_agree", HY, with_twin_at_other_coords, "differ in coords"),
    ("prompt_ids_match", SELF, misname, "prompt 7, not 1"),
    ("snapshots_readable", SELF, cut(SELF, 40_000), "cut short"),
    ("snapshots_readable", SELF, cut(SELF, 0), "cut short"),
    ("snapshots_readable", HY, cut(HY, 40_000), "cut short"),
    ("snapshots_readable", HY, lambda: flip_a_bit(HY), "damaged"),
    ("snapshots_readable", SELF, lambda: shutil.copy(CAUSAL, SELF), "no 'records'"),
    ("snapshots_readable", SELF, lambda: SELF.write_text("version https"), "not a torch.save"),
    ("snapshots_readable", HY, lambda: edit(HY, lambda a: a.pop("coords")), "no array 'coords'"),
    ("snapshots_readable", HY, hy_array("stages", lambda s: s.astype(object)), "Object arrays"),
    ("snapshots_readable", HY, hy_array("features", lambda f: f.astype(object)), "unusable"),
    ("snapshots_readable", HY, hy_array("features", lambda f: f.astype("O", "F")), "allow_pickle"),
    ("snapshots_readable", HY, hy_array("features", lambda f: f[1:]), "for 60 stages"),
    ("snapshots_readable", HY, lambda: with_repeated_row(1), f"two different rows for {HY_AT}"),
]


@pytest.mark.parametrize(("check", "path", "change", "place"), BAD, ids=[b[3] for b in BAD])
def test_a_bad_snapshot_is_refused_by_file_and_place(probe, check, path, change, place):
    change()
    [failed] = [found for found in probe(status=2).json["checks"] if not found["passed"]]
    assert failed["name"] == check
    assert failed["detail"].startswith(str(path))
    assert place in failed["detail"]
    assert not (OUT / "manifest.json").exists()


def test_a_value_that_rounds_to_the_largest_float16_is_kept(probe):
    set_a_value(65519)
    probe()
    assert the_value(load(OUT / "causal_forcing/prompt_0001.pt")) == 65504


def test_every_bad_item_is_reported_and_the_good_ones_are_kept(probe):
    originals = {path: path.read_bytes() for path in (SELF, CAUSAL, HY)}
    misname(), set_a_value(1e9), set_hy_nan()
    error = probe(status=2).err
    assert all(str(path) in error for path in originals)
    items = probe("--dry-run", status=2).json["items"]
    refused = [item for item in items if item["state"] == "refused"]
    assert f"a NaN at {HY_AT}" in refused[2]["reason"]
    for path, data in originals.items():
        path.write_bytes(data)
    assert probe().json["built"] == NAMES[1::2]
    assert_expected_dataset()


def test_the_list_of_bad_items_is_never_cut(probe):
    for prompt_id in range(2, 25):
        Path(f"self/runs/prompt_{prompt_id:02d}.pt").touch()
    error = probe(causal_root=None, hy_root=None, max_prompts="all", status=2).err
    assert error.count("cut short") == 23


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    ("extra", "name"),
    [(MakesAFolder(), "posix.mkdir"), (range(3), "range"), (np.array([None]), "ObjectDType")],
)
def test_other_types_are_refused_by_name_and_never_run(probe, extra, name):
    edit(SELF, lambda saved: saved.update(extra=extra))
    assert f"{name}, which is not allowed" in probe(status=2).err
    assert not Path("executed").exists()


def test_the_callers_own_allow_list_is_left_as_it_was(probe):
    with torch.serialization.safe_globals([np.ndarray]):
        before = set(torch.serialization.get_safe_globals())
        probe()
        assert set(torch.serialization.get_safe_globals()) == before


def test_an_item_that_is_written_wrongly_is_caught(probe, monkeypatch):
    def save_steps_reversed(content, path):
        features = {role: tensor.flip(1) for role, tensor in content["features"].items()}
        torch.save(content | {"features": features}, path)

    monkeypatch.setattr(build, "_save", save_steps_reversed)
    [failed] = [found for found in probe(status=1).json["checks"] if not found["passed"]]
    assert (failed["name"], failed["offenders"]) == ("items_equal_snapshots", NAMES)
    assert not list(OUT.rglob("*.pt"))


@pytest.mark.parametrize("name", ["timesteps", "coords"])
def test_a_nan_beside_the_features_is_refused(probe, name):
    edit(HY, lambda arrays: arrays.update({name: arrays[name] * np.nan}))
    assert "in its timesteps or coords" in probe(status=2).err
