"""What docs/extending.md says to change is enough."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tensorkiln import Cache, ProbeDataset
from tensorkiln.checkpoints import families
from tensorkiln.checkpoints.export import Export, json_file
from tensorkiln.checkpoints.hrm.demo import save_alone
from tensorkiln.checkpoints.readers import table
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.snapshots.layouts import LAYOUTS, SnapshotLayout
from tensorkiln.probes.snapshots.snapshot import Snapshot
from tensorkiln.probes.update import update
from tensorkiln.text.recipes.named import RECIPES, NamedRecipe
from tests.checkpoints.runs import same_tensors, weights
from tests.docs.pages import ROOT, blocks
from tests.store.bucket import in_a_bucket
from tests.store.toy import assert_cache_holds
from tests.tiny import PROMPTS, assert_holds

SOURCE, TRAINER = (block.text for block in blocks(ROOT / "docs/extending.md"))


def test_a_source(tiny_model, tmp_path):
    shutil.copytree(ROOT / "tensorkiln", tmp_path / "tensorkiln")
    module = tmp_path / "tensorkiln/tables/read.py"
    text = module.read_text().replace("\nTEXT_READERS:", f"\n{SOURCE}\nTEXT_READERS:")
    module.write_text(
        text.replace('".jsonl": read_json,', '".jsonl": read_json, ".pairs": read_pairs,')
    )
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/a.pairs").write_text("fox = a red fox\r\nowl\r\ncat = 猫\r\n", "utf-16")

    command = [sys.executable, "-m", "tensorkiln", "embed", "--model", tiny_model()]
    command += ["--prompts=prompts", "--out=cache", "--on-error=skip", "--compute-dtype=float32"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "a.pairs, line 2: it has no" in done.stderr
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), {"fox": "a red fox", "cat": "猫"})


def test_a_trainers_checkpoint(cli, tiny_model, tmp_path, monkeypatch):
    exec(TRAINER, added := {})
    monkeypatch.setattr(table, "READERS", [*table.READERS, added["STAGES"]])
    for step in (9, 10):
        (folder := tmp_path / f"run/step-{step}").mkdir(parents=True)
        saved = list(weights(tiny_model(seed=step % 2)).items())
        for stage in (0, 1):
            save_file(dict(saved[stage::2]), folder / f"stage-{stage}.safetensors")

    flags = ["--ckpt-path", tmp_path / "run", "--hf-config", tiny_model(), "--dtype=float32"]
    cli("convert", *flags, "--out", tmp_path / "out")
    assert same_tensors(weights(tmp_path / "out"), weights(tiny_model(seed=0)))

    (folder / "stage-1.safetensors").unlink()
    assert "keys missing" in cli("convert", *flags, "--out", tmp_path / "half", status=1).err


def test_a_storage(embed, tiny_model, tmp_path):
    with in_a_bucket():
        embed(PROMPTS)
        assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS)
    assert not (tmp_path / "cache").exists()


def test_a_named_recipe(embed, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "brief", NamedRecipe({"template": "none", "max_length": 2}))
    embed({"fox": "a red fox in the snow"}, "--recipe", "brief")
    assert len(Cache(tmp_path / "cache").get("fox")) == 2


def test_a_snapshot_layout(tmp_path, monkeypatch):
    def read(path, wanted):
        saved = load_file(path)
        return Snapshot({place: saved["states"][place] for place in wanted})

    monkeypatch.setitem(LAYOUTS, "stacked", SnapshotLayout("*.safetensors", r"(\d+)", read))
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

    new = families.CheckpointFamily(applies, adapt, "save_", ("params.json",))
    monkeypatch.setattr(families, "FAMILIES", [new, *families.FAMILIES])
    saved = weights(tiny_model())
    save_alone({"net": saved}, tmp_path / "run/save_3")
    (tmp_path / "run/params.json").write_bytes((tiny_model() / "config.json").read_bytes())
    project = {"checkpoints": {"release": {"ckpt_path": "run", "out_dir": "out"}}}
    (tmp_path / "tensorkiln.yaml").write_text(json.dumps(project))
    monkeypatch.delenv("DAGSTER_HOME", raising=False)

    assert "1 converted" in cli("backfill", "--project", tmp_path).out
    released = load_file(tmp_path / "out/epoch_3/model.safetensors")
    assert all(released[name].equal(tensor.float()) for name, tensor in saved.items())


def test_an_encoder(tmp_path, monkeypatch):
    entry = {"model": "m", "out": "c", "rows": (rows := {"a": "ant", "b": "bear"})}
    (tmp_path / "tensorkiln.yaml").write_text(json.dumps({"toys": {"few": entry}}))
    # This stands for the new row in the source: every process gets it, torchrun's workers too.
    (tmp_path / "sitecustomize.py").write_text(
        """
from pathlib import Path
from tensorkiln.pipelines import PIPELINES
from tests.store.toy import Toy

PIPELINES.append(Toy(Path()).pipeline)
"""
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parent.parent}")
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    command = [sys.executable, "-m", "tensorkiln", "backfill", "--project", tmp_path, "--json"]
    assert (
        json.loads(subprocess.check_output(command))["pipelines"]["few"]["counts"]["encoded"] == 2
    )
    assert_cache_holds(Cache(tmp_path / "c", verify=True), rows, "m")

    program = f"""
from tensorkiln import project_definitions

definitions = project_definitions({str(tmp_path)!r})
print(*sorted(key.path[1] for key in definitions.resolve_all_asset_keys()))
print(definitions.resolve_sensor_def("few_sensor").name)
"""
    shown = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert shown == ["cache", "encoder", "shards", "toy_files", "toy_table", "few_sensor"]
