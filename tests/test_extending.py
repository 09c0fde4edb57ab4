"""What docs/architecture.md says to change is enough."""

import json
import subprocess
import sys

import torch
from safetensors.torch import load_file, save_file

from tensorkiln import Cache, ProbeDataset
from tensorkiln.checkpoints import families
from tensorkiln.checkpoints.export import Export, json_file
from tensorkiln.checkpoints.hrm.demo import save_alone
from tensorkiln.probes.layouts import LAYOUTS, Layout
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.snapshot import Snapshot
from tensorkiln.probes.update import update
from tensorkiln.text.named_recipes import RECIPES, NamedRecipe


def test_a_named_recipe(embed, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "brief", NamedRecipe({"template": "none", "max_length": 2}))
    embed({"fox": "a red fox in the snow"}, "--recipe", "brief")
    assert len(Cache(tmp_path / "cache").get("fox")) == 2


def test_a_snapshot_layout(tmp_path, monkeypatch):
    def read(path, wanted):
        saved = load_file(path)
        return Snapshot({place: saved["states"][place] for place in wanted})

    monkeypatch.setitem(LAYOUTS, "stacked", Layout("*.safetensors", r"(\d+)", read))
    states = torch.arange(4 * 2 * 3 * 5.0).view(4, 1, 2, 3, 5)
    save_file({"states": states}, tmp_path / "7.safetensors")
    family = {"root": tmp_path, "layout": "stacked", "layers": [0, 1, 2, 3], "variant": "v"}
    family |= {"timesteps": [2, 1], "grid": [1, 1, 3]}
    update(ProbeSettings(output_root=tmp_path / "out", chunks=1, steps=2, families={"new": family}))
    [item] = ProbeDataset(tmp_path / "out")
    assert item["prompt_id"] == 7
    assert item["features"]["late"].equal(states[2].half())


def test_a_checkpoint_family(cli, tiny_model, tmp_path, monkeypatch):
    def adapt(folder, index, settings, sources):
        config = sources.read_mapping(folder.parent / "params.json")
        tensors = {key.removeprefix("net."): stored for key, stored in index.items()}
        return Export(tensors, {}, {"config.json": json_file(config)}, False, "float32")

    def applies(settings):
        return (settings.ckpt_path / "params.json").exists()

    new = families.Family(applies, adapt, "save_", ("params.json",))
    monkeypatch.setattr(families, "FAMILIES", [new, *families.FAMILIES])
    weights = load_file(tiny_model() / "model.safetensors")
    save_alone({"net": weights}, tmp_path / "run/save_3")
    (tmp_path / "run/params.json").write_bytes((tiny_model() / "config.json").read_bytes())
    project = {"checkpoints": {"release": {"ckpt_path": "run", "out_dir": "out"}}}
    (tmp_path / "tensorkiln.yaml").write_text(json.dumps(project))
    monkeypatch.delenv("DAGSTER_HOME", raising=False)

    assert "1 converted" in cli("backfill", "--project", tmp_path).out
    released = load_file(tmp_path / "out/epoch_3/model.safetensors")
    assert all(released[name].equal(tensor.float()) for name, tensor in weights.items())


def test_an_embedder(tmp_path):
    (tmp_path / "tensorkiln.yaml").write_text("toys: {few: {model: m, out: c, rows: {a: ant}}}")
    # In a new process, since the table is read when the project's schema is imported.
    program = f"""
from pathlib import Path
from tensorkiln.embedders import EMBEDDERS, Embedder
from tensorkiln.store.pipeline import Preview
from tests.store.toy import Toy, ToySettings

toy = Toy(Path({str(tmp_path / "c")!r}))
EMBEDDERS.append(Embedder(toy.pipeline, ToySettings, "toys", "toy", lambda _: Preview([])))

from tensorkiln import project_definitions

definitions = project_definitions({str(tmp_path)!r})
assert definitions.resolve_job_def("few_plan").execute_in_process().success
print(*sorted(key.path[1] for key in definitions.resolve_all_asset_keys()))
print(definitions.resolve_sensor_def("few_sensor").name)
"""
    shown = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert shown == ["cache", "encoder", "shards", "toy_files", "toy_table", "few_sensor"]
