from pathlib import Path

import pytest
import torch

from tensorkiln import Cache, TrainingSet
from tensorkiln.core.s3 import objects
from tests.platform.conftest import built, project  # noqa: F401
from tests.prompts.conftest import write
from tests.sources.test_datasets import png, write_parquet
from tests.training.conftest import prepare, whole  # noqa: F401
from tests.training.test_prepare import FORMS, captions


def downloads(proxy, folder):
    paths = (path for method, path in proxy.requests if method == "GET" and "?" not in path)
    return [path.rpartition("/")[2] for path in paths if f"/{folder}/" in path]


def test_an_unchanged_object_is_not_downloaded_again(put, bucket, proxy, cli, tiny_model, tmp_path):
    put("in/a.csv", b"id,prompt\na,a fox\n"), put("in/süß +1/b.jsonl", b'{"id": "b", "text": "x"}')
    command = ["embed", "--model", tiny_model(), "--out", tmp_path / "cache", "--json", "--prompts"]
    assert cli(*command, f"{bucket}/in").json["encoded"] == 3
    put("in/a.csv", b"id,prompt\na,a hen\n")
    proxy.requests.clear()
    assert cli(*command, f"{bucket}/in").json["encoded"] == 1
    assert downloads(proxy, "in") == ["a.csv"]
    assert Cache(tmp_path / "cache").info("a")["source"] == "a hen"
    assert cli(*command, f"{bucket}/in/**/*.jsonl", "--prune").json["removed"] == 1
    assert "Check the key" in cli(*command, f"{bucket}/absent.csv", status=2).err
    put("in/a.csv", b'id,prompt\na,"cut')
    assert f"{bucket}/in/a.csv, line 2" in cli(*command, f"{bucket}/in", status=2).err


def test_listings_are_paged(put, bucket, proxy):
    for number in range(1001):
        put(f"many/{number}", b"")
    assert len(dict(objects.listing(f"{bucket}/many/"))) == 1001
    assert len(proxy.requests) == 2


@pytest.mark.parametrize("form", ["glob", "image folder", "coco", "kohya", "tar", "parquet"])
def test_each_form_of_dataset_is_read_as_from_a_disk(prepare, put, bucket, proxy, form):  # noqa: F811
    files, flags, id = FORMS[form]
    for name, content in files.items():
        write(name, content)
    if form == "parquet":
        write_parquet("d/train.parquet", image=[{"bytes": png(0)}], text=[["x", "y"]])
    for path in filter(Path.is_file, Path().rglob("*")):
        put(f"in/{path}", path.read_bytes())
    count = next((at for at, flag in enumerate(flags) if flag.startswith("--")), len(flags))
    remote = [f"{bucket}/in/{one}" for one in flags[:count]] + flags[count:]
    prepare("--data", *remote)
    assert captions() == {id: ["x", "y"]}
    first = TrainingSet("set")[id]
    proxy.requests.clear()
    prepare("--data", *remote)
    assert not [name for name in downloads(proxy, "in") if name.endswith((".png", ".tar", ".txt"))]
    assert prepare("--data", *flags).json["encoded"] == 0
    torch.testing.assert_close(TrainingSet("set")[id], first)


def test_a_project_watches_a_prefix_and_builds_to_the_bucket(project, put, bucket, tiny_model):  # noqa: F811
    put("in/a.csv", b"id,prompt\na,a fox\n")
    entry = {"model": str(tiny_model()), "prompts": f"{bucket}/in/", "out": f"{bucket}/cache"}
    project.configure(embeddings={"train": entry})
    assert project.status("train")["state"] == "missing"
    project.run("backfill")
    assert (project.status("train")["state"], project.settle("train")) == ("fresh", [])
    assert project.metadata("train", "cache")["path"] == f"{bucket}/cache"
    put("in/b.csv", b"id,prompt\nb,a fox\n")
    assert project.settle("train") == [("train_plan", True), ("train_publish", True)]
    assert list(Cache(f"{bucket}/cache")) == ["", "a", "b"]
    files = filter(Path.is_file, project.root.rglob("*"))
    assert not [path for path in files if b"kiln-test-secret" in path.read_bytes()]


@pytest.mark.usefixtures("built")
def test_a_projects_set_releases_and_probes(project, put, bucket, whole):  # noqa: F811
    from tensorkiln.checkpoints.hrm.demo import make_run
    from tensorkiln.probes.demo import write_demo_snapshots

    put("in/a.png", png(0)), put("in/a.txt", b"a fox")
    make_run(project.root / "run")
    roots = write_demo_snapshots(project.root / "snapshots", prompts=2)
    probes = {name.replace("-", "_"): str(root) for name, root in roots.items()}
    own = {"pipeline": str(whole("sd")[1]), "data": f"{bucket}/in", "resolution": 64}
    project.configure(
        training_sets={"mine": own | {"out": f"{bucket}/set", "compute_dtype": "float32"}},
        checkpoints={
            "hrm": {"ckpt_path": "run", "out_dir": f"{bucket}/releases", "verify": "load"}
        },
        probes={"seen": probes | {"output_root": f"{bucket}/probes", "max_prompts": 2}},
    )
    project.run("backfill")
    assert [project.status(name)["state"] for name in ("mine", "hrm", "seen")] == ["fresh"] * 3
    assert captions(f"{bucket}/set") == {"a": ["a fox"]}
    for name, _ in objects.listing(f"{bucket}/", deep=True):
        if name.endswith("current.json"):
            objects.delete(f"{bucket}/{name}")
    for name in ("hrm", "seen"):
        assert "lacks its latest files" in project.status(name)["reasons"][0]
    project.run("backfill")
    assert [project.status(name)["state"] for name in ("hrm", "seen")] == ["fresh"] * 2
