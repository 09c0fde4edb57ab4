import base64
import io
import shutil

import pytest
import yaml
from PIL import Image

from tensorkiln import Cache
from tensorkiln.vision.ming.block import Block
from tests.vision.helpers import EXPECTED, MEDIA_FILES, MODEL, cut, noise

PLAN, PUBLISH = ("pics_plan", True), ("pics_publish", True)


@pytest.fixture
def configure(project):
    shutil.copytree(MEDIA_FILES, project.root / "media")

    def write(**changes):
        entry = {"model": str(MODEL), "media": ["media/"], "out": "cache", "shard_size": 3}
        entry |= {"compute_dtype": "float32", "store_dtype": "float32", "video_min_pixels": 4096}
        project.configure(media={"pics": entry | changes})

    write()
    return write


def test_the_demo_is_built_by_a_backfill_and_shown(project, cli):
    cli("init", project.root, "--demo")
    entry = yaml.safe_load((project.root / "tensorkiln.yaml").read_text())["media"]["media"]
    assert project.status("media")["state"] == "missing"
    assert project.run("backfill", "media").json["pipelines"]["media"]["counts"]["encoded"] == 6
    assert project.status("media")["state"] == "fresh"
    assert Cache(project.root / entry["out"]).info("spinning.mp4")["kind"] == "video"
    assert set(project.partitions("media_shards", "media", "shards").values()) == {"MATERIALIZED"}
    agreement = project.check("media", "cache", "agrees_with_plain_pass")
    assert 0 < agreement.metadata["figure"].value < agreement.metadata["limit"].value

    table = project.metadata("media", "media_table")
    png = base64.b64decode(table["contact_sheet"].partition("base64,")[2][:-1])
    assert Image.open(io.BytesIO(png)).size == (606, 338)
    assert [record.data["kind"] for record in table["preview"].records].count("image") == 5


@pytest.mark.usefixtures("built")
def test_the_sensor_follows_the_folder(project, configure):
    media, out = project.root / "media", project.root / "cache"
    assert project.settle("pics") == [PLAN, PUBLISH]
    for name in Cache(out):
        assert (Cache(out).get(name) - EXPECTED[f"{name}/embeds"]).abs().max() < 1e-5
    (media / "small.txt").write_text("a caption")
    assert project.settle("pics") == []

    (media / "small.png").rename(media / "moved.png")
    assert project.settle("pics") == [PLAN, PUBLISH]
    shown = project.metadata("pics", "cache")
    assert (shown["added"], shown["removed"], shown["encoded"]) == (1, 1, 0)

    version = Cache(out).version
    Image.fromarray(noise(64, 64)).save(media / "cut.jpg")
    cut(media / "cut.jpg")
    (media / "empty.mp4").touch()
    assert project.settle("pics") == [PLAN, ("pics_publish", False)]
    assert Cache(out).version == version
    status = project.status("pics")
    assert status["state"] == "blocked"
    assert all(name in status["reasons"][0] for name in ("cut.jpg", "empty.mp4"))

    configure(on_error="skip")
    assert project.settle("pics") == [PLAN, PUBLISH]
    skipped = project.check("pics", "cache", "no_rows_skipped")
    assert not skipped.passed
    assert len(skipped.metadata["offenders"].records) == 2

    configure(on_error="skip", max_pixels=4096)
    assert project.settle("pics") == [("pics_plan", False)]
    assert (
        "max\\_pixels" in project.check("pics", "media_table", "same_model_and_recipe").description
    )


@pytest.mark.usefixtures("built")
def test_a_wrong_sample_fails_the_shards_check(project, configure, monkeypatch):
    monkeypatch.setattr(Block, "_attend", lambda _, workspace, *__: workspace.attended.zero_())
    assert project.settle("pics") == [PLAN, ("pics_publish", False)]
    check = project.check("pics", "shards", "agrees_with_plain_pass")
    assert not check.passed
    assert check.metadata["figure"].value > check.metadata["limit"].value


@pytest.mark.usefixtures("built")
def test_a_folder_of_only_bad_files_names_them(project, configure):
    (project.root / "bad").mkdir()
    (project.root / "bad/empty.png").touch()
    configure(media=["bad"])
    assert "empty.png" in project.run("backfill", status=1).json["pipelines"]["pics"]["errors"][0]
