"""`probe --recorded`, and datasets whose layers are not the four roles."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tensorkiln import KilnError, ProbeDataset, Recorder
from tensorkiln.core.files.records import sealed
from tensorkiln.probes.settings import ProbeSettings, plain_name
from tensorkiln.probes.snapshots import recorded
from tensorkiln.probes.update import update
from tests.probes.conftest import OUT, assert_expected_dataset, expected, files, manifest

FILE = Path("mine/prompt_0001.safetensors")
STEPS = [0, 10, 20]


def states(prompt_id, index):
    """`[chunks, steps, tokens, width]`. Each prompt has its length, and each layer its shape."""
    generator = torch.Generator().manual_seed(100 * prompt_id + index)
    return torch.randn(2, 3, 2 + prompt_id + index, 4 + index, generator=generator)


def record(folder="mine", prompt_ids=(0, 1), names=("low", "high"), scale=1, late=0, **options):
    layers = {name: torch.nn.Identity() for name in names}
    recorder = Recorder(folder, layers, **options)
    for prompt_id in prompt_ids:
        with recorder.prompt(prompt_id, f"prompt_{prompt_id}", seed=prompt_id + 5):
            for chunk, step in np.ndindex(2, 3):
                recorder.at(chunk=chunk, step=STEPS[step], timestep=9 - step - late * chunk)
                for index, layer in enumerate(layers.values()):
                    layer(scale * states(prompt_id, index)[chunk, step])


@pytest.fixture
def run(probe):
    unset = dict.fromkeys(["self_root", "causal_root", "hy_root", "chunks", "max_prompts"])
    return lambda *folders, **changes: probe("--recorded", *folders or ["mine"], **unset | changes)


def test_a_folder_describes_itself(run):
    names = ["z", "blocks.3/attn", "层 2", "final", "a"]
    record(prompt_ids=[0, 3, 12], names=names, variant="v2")
    assert run().err == ""
    dataset = ProbeDataset(OUT)
    assert (dataset.families, dataset.prompt_ids, dataset.roles) == (["mine"], [0, 3, 12], names)
    for item in dataset:
        prompt_id = item["prompt_id"]
        assert list(item["features"]) == names
        for index, name in enumerate(names):
            wanted = states(prompt_id, index).numpy().astype(np.float16)
            np.testing.assert_array_equal(item["features"][name].numpy(), wanted, strict=True)
            assert not np.array_equal(item["features"][name].numpy(), wanted[:, ::-1])
            assert item["positions"][name].tolist() == list(range(wanted.shape[2]))
        assert (item["seed"], item["model_variant"]) == (prompt_id + 5, "v2")
        assert (item["chunks"].tolist(), item["steps"].tolist()) == ([0, 1], STEPS)
        assert (item["timesteps"].tolist(), item["coords"].shape) == ([9, 8, 7], (0, 3))
    assert manifest()["dataset_version"] == 2

    before = files()
    assert (run().json["built"], files()) == ([], before)
    record(prompt_ids=[3, 4], names=names, variant="v2")
    assert run().json["built"] == ["mine/prompt_0004"]


def test_chunks_and_steps_can_be_cut_and_timesteps_may_differ_by_chunk(run):
    record(late=0.5)
    assert run(steps=2, chunks=5).err == ""
    item = ProbeDataset(OUT)[1]
    assert item["features"]["high"].equal(states(1, 1)[:, :2].half())
    assert item["timesteps"].tolist() == [[9, 8], [8.5, 7.5]]
    assert "--max-tokens is not used" in run(max_tokens=5).err


def test_several_folders_beside_the_built_in_families(run, probe):
    probe()
    before = manifest()
    record(), record("runs/SmolLM2-135M v1.0", [0, 1, 2], ["only", "low"])
    result = probe("--recorded", "mine", "--recorded", "runs/SmolLM2-135M v1.0/", max_prompts=None)
    assert (len(result.json["built"]), result.json["waiting"]) == (4, [2])
    assert_expected_dataset()
    dataset = ProbeDataset(OUT)
    assert dataset.families[3:] == ["mine", "SmolLM2-135M_v1.0"]
    assert [len(item["features"]) for item in dataset] == [4] * 6 + [2] * 4
    assert list(dataset[-1]["features"]) == ["only", "low"]
    assert ProbeDataset(OUT, families="mine").roles == ["low", "high"]
    chosen = ProbeDataset(OUT, families=dataset.families[3:], roles="low")
    assert chosen[3]["features"]["low"].equal(states(1, 1).half())
    with pytest.raises(KilnError, match="self_forcing has no role 'low'"):
        ProbeDataset(OUT, roles="low")
    assert (probe().json["built"], manifest()) == ([], before)  # and so version 1 again


@pytest.mark.parametrize(
    ("layers", "roles"),
    [({"deep": 29, "shallow": 7}, ["deep", "shallow"]), ([29, 7], ["layer_29", "layer_7"])],
)
def test_the_other_layouts_take_any_layers_too(probe, layers, roles):
    family = {"root": "causal", "layout": "causal_forcing", "layers": layers, "variant": "v"}
    family |= {"timesteps": [4, 3, 2, 1], "grid": [3, 30, 52]}
    update(ProbeSettings(output_root=OUT, chunks=2, families={"two": family}))
    features, wanted = ProbeDataset(OUT)[1]["features"], expected("causal_forcing/prompt_0001")
    assert list(features) == roles
    assert features[roles[0]].equal(wanted["features"]["final"])
    assert features[roles[1]].equal(wanted["features"]["early"])


def test_the_report_has_every_layer_and_the_recorded_step_numbers(cli, snapshots):
    names = ["_a$", "$^$", *(f"layer {n}" for n in range(8))]
    record(names=names)
    cli("probe", "--recorded", "mine", "--out", OUT)
    table = pd.read_parquet(OUT / "report/records.parquet")
    assert table["role"].unique().tolist() == names
    [norm] = table.query("prompt_id == 1 and role == '$^$' and chunk == 1 and step == 20")["norm"]
    norms = states(1, 1).norm(dim=-1).mean(-1)
    assert norm == pytest.approx(norms[1, 2].item(), rel=1e-3)
    assert norm != pytest.approx(norms[1, 1].item(), rel=1e-3)


def from_the_future():
    text = sealed({"anything": "new"}, recorded.FORMAT + 1).decode()
    save_file({}, FILE, {"tensorkiln_snapshot": text})


def with_labels():
    with safe_open(FILE, "pt") as file:
        metadata = file.metadata()
    tensors = {name: one.clone() for name, one in load_file(FILE).items()}
    save_file(tensors | {"labels": torch.ones(1)}, FILE, metadata)


def again(**options):
    return lambda: record(prompt_ids=[1], overwrite=True, **options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: FILE.write_bytes(FILE.read_bytes()[:-9]), "is cut short or damaged"),
        (lambda: FILE.write_bytes(FILE.read_bytes()[:-64] + bytes(64)), "is cut short or damaged"),
        (lambda: FILE.write_bytes(b""), "is cut short or damaged"),
        (lambda: save_file({"x": torch.ones(1)}, FILE), "was not written by tensorkiln's Recorder"),
        (with_labels, "holds 'labels', which the Recorder did not write"),
        (from_the_future, "has format version 2"),
        (lambda: shutil.copy("mine/prompt_0000.safetensors", FILE), "says inside that it is"),
        (again(scale=1e6), "overflows float16"),
        (again(scale=float("nan")), "has a NaN at layer low, chunk 0, step 0"),
        (again(names=["low"]), "was recorded with layers=['low'], and other mine snapshots with"),
        (again(call=0), "was recorded with call=0"),
        (again(output=lambda x: x[:, :2]), "has width 2"),
    ],
)
def test_a_bad_snapshot_is_named_and_the_remedy_works(run, spoil, message):
    record(prompt_ids=[0, 1, 2])
    spoil()
    assert f"{FILE} {message}" in run(status=2).err
    assert not (OUT / "manifest.json").exists()
    FILE.unlink()
    record(prompt_ids=[1])
    assert len(run().json["built"]) == 1


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_changed_byte_is_noticed(tmp_path, data):
    path, changed = tmp_path / FILE, tmp_path / "changed.safetensors"
    if not path.exists():
        record(path.parent, [1])
    content = bytearray(path.read_bytes())
    index = data.draw(st.integers(0, len(content) - 1))
    harmless = content[index] == ord(" ") and index < 8 + int.from_bytes(content[:8], "little")
    content[index] ^= data.draw(st.integers(1, 255))
    changed.write_bytes(content)
    if not (harmless and chr(content[index]).isspace()):
        with pytest.raises(KilnError):
            recorded.read_recorded(changed)


def test_files_that_are_not_used_are_named_and_copies_must_agree(run):
    record()
    shutil.copy(FILE, "mine/prompt_0001 (copy).safetensors")
    shutil.copy(FILE, "mine/prompt_1.safetensors")
    Path("mine/._prompt_0001.safetensors").touch()
    assert run().err.endswith("give no prompt: 'mine/prompt_0001 (copy).safetensors'.\n")
    record(prompt_ids=[1], scale=2, overwrite=True)
    assert "differ in layer low, chunk 0, step 0" in run(status=2).err


def test_snapshots_that_a_copy_has_misplaced_are_named_and_clutter_is_not(run):
    record()
    shutil.copytree("mine", "mine/@eaDir")
    for name in (".DS_Store", f"._{FILE.name}", f".{FILE.name}.aB3x", f".unfinished/{FILE.name}"):
        Path("mine", name).write_bytes(b"\0\5\x16\7")
    record("mine/inner")
    assert run("mine", "mine/inner").err == ""
    names = ["prompt_0002.safetensors.part", "PROMPT_0003.SAFETENSORS"]
    for name in names:
        shutil.copy(FILE, f"mine/{name}")
    said = run().err
    assert all(f"'mine/{name}'" in said for name in [*names, f"inner/{FILE.name}"])
    assert ProbeDataset(OUT).prompt_ids == [0, 1]


def test_a_folder_keeps_its_family_when_a_mac_respells_its_name(run):
    record("caf\u00e9")
    run("caf\u00e9")
    Path("caf\u00e9").rename("cafe\u0301")
    assert (run("cafe\u0301").json["built"], ProbeDataset(OUT).families) == ([], ["caf\u00e9"])


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["mine", "other/Mine"], "clashes with that of mine"),
        (["report"], "clashes with the dataset's report"),
        (["gone"], "gone is not a folder"),
        (["self"], "self/*.safetensors: 0 prompts"),
    ],
)
def test_bad_folders_are_explained(run, folders, message):
    assert message in run(*folders, status=2).err


@given(st.text(st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1))
def test_any_folder_gives_a_name_that_a_path_and_dagster_can_hold(name):
    assume(plain_name(name) not in ("report", "manifest_json"))
    [family] = ProbeSettings(output_root="out", recorded=[f"/a/{name}"]).every_family()
    assert not family.startswith(".")
    assert not any(part in family for part in ["/", "|", ",", "[", "]", "..."])
    assert f"_{plain_name(family)}".isidentifier()
    assert plain_name(family).isascii()


@pytest.mark.parametrize(
    "change", [{"shapes": [1]}, {"shapes": {"low": [1] * 4}}, {"roles": ["x"]}, {"recorder": 1}]
)
def test_a_damaged_manifest_of_version_2_is_restored(run, change):
    record()
    run()
    before, damaged = manifest(), manifest()
    damaged["inventory"][0] |= change
    (OUT / "manifest.json").write_text(json.dumps(damaged))
    with pytest.raises(KilnError, match="is damaged"):
        ProbeDataset(OUT)
    assert (run().json["built"], manifest()) == ([], before)
